"""CoNLL and CoNLL-U files: a word a line, in columns, and an empty line after each sentence. And raw text's words."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, pairwise
from pathlib import Path
from typing import NamedTuple

from extras.readers import tables
from extras.readers.tables import CONLL_FORMATS, Layout, header_among
from extras.readers.text import read_lines
from support.cli import UserError
from support.sources import UNSPACED, pattern

SAMPLE = 5000  # lines, from which the columns are told
WORDS = ("tokens", "words", "token", "word", "form", "text")  # the usual names of the two columns
TAGS = ("tags", "ner_tags", "labels", "tag", "ner_tag", "ner", "label", "upos", "pos_tags", "pos")
PLACE = re.compile(r"\d+([-.]\d+)?")
ENTITY_TAG = re.compile(r"O|[BIMESLUW][-_].+", re.IGNORECASE)

# A run of letters and digits; or else one character, which is punctuation or of a script that has no spaces.
WORD = rf"[[\p{{L}}\p{{M}}\p{{N}}\p{{Cf}}]--{UNSPACED}]+|(?=\S)\X"


class WordLine(NamedTuple):
    number: int
    fields: list[str]
    multiword: list[str] | None  # the fields of a line such as 3-4 before it, which says that words are written as one


class ConllFile(NamedTuple):
    path: Path
    layout: Layout  # whose `skip` is the number of the header's line, or 0
    is_numbered: bool  # whether each word's line starts with its place in the sentence

    @classmethod
    def of(cls, path: Path, named: Sequence[str], encoding: str | None) -> "ConllFile":
        """`named` are the columns that the user asked for."""
        sample = islice(read_lines(path, encoding), SAMPLE)
        lines = [(number, line) for number, line in sample if line.strip() and line[0] != "#"]
        if not lines:
            raise UserError(f"{path} has no words")
        separator = "\t" if sum("\t" in line for _, line in lines) > len(lines) / 2 else " "
        rows = [fields_of(line, separator) for _, line in lines]
        ((width, _),) = Counter(map(len, rows)).most_common(1)
        wanted: tables.Columns = [[name] for name in named if not name.isdecimal()] or [WORDS, TAGS]
        header = header_among([Layout(lines[0][0], separator, rows[0])] if len(rows[0]) == width else [], wanted)
        return cls(path, header or Layout.numbered(separator, width), is_numbered([row[0] for row in rows], width))

    def sentences(self, lines: Iterable[tuple[int, str]]) -> Iterator[list[WordLine]]:
        """Comments, -DOCSTART- and CoNLL-U's lines such as 3-4 and 8.1 are no words."""
        width = len(self.layout.names)
        words: list[WordLine] = []
        multiword = None
        for number, line in lines:
            fields = fields_of(line, self.layout.separator) if line.strip() else []
            is_comment = line.startswith("#") and (self.is_numbered or len(fields) != width or "=" in fields[1:])
            if number == self.layout.skip or line.startswith("-DOCSTART-") or (is_comment and not words):
                continue
            if words and (not any(fields) or (self.is_numbered and fields[0] == "1" and words[-1].fields[0] != "0")):
                yield words
                words = []
            if not any(fields) or (self.is_numbered and re.fullmatch(r"\d+\.\d+|#.*", fields[0])):
                continue
            if self.is_numbered and re.fullmatch(r"\d+-\d+", fields[0]):
                multiword = fields
                continue
            if len(fields) != width:
                is_blank = line[0].isspace() and len(fields) == width - 1
                cause = ", since its word is a space: remove the line" if is_blank else ""
                raise UserError(f"{self.path}, line {number}: {len(fields)} fields where the file has {width}{cause}")
            words.append(WordLine(number, fields, multiword))
            multiword = None
        if words:
            yield words

    def records(self, encoding: str | None) -> Iterator[tables.Row]:
        """Each sentence as a row that has a list for each column."""
        for words in self.sentences(read_lines(self.path, encoding)):
            columns = {name: [word.fields[at] for word in words] for at, name in enumerate(self.layout.names)}
            yield f"{self.path}, line {words[0].number}", columns


def is_numbered(firsts: Sequence[str], width: int) -> bool:
    """Whether the `firsts` of the lines are no words. Beside only one other column, they have to count up."""
    places = [int(re.split("[-.]", first)[0][:9]) for first in firsts if PLACE.fullmatch(first)]
    counts_up = sum(one + 1 == following for one, following in pairwise(places)) > len(firsts) / 3
    return len(places) > 0.8 * (len(firsts) - 1) and (width > 2 or (width == 2 and counts_up))


def entity_tags(tags: Iterable[str]) -> set[str]:
    """Those that are BIO tags or their relatives, if most of the different ones are. The rest are then mistyped."""
    distinct = set(tags)
    found = {tag for tag in distinct if ENTITY_TAG.fullmatch(tag) or ("B" in distinct and tag in set("BIMESLU"))}
    return found if len(found) > len(distinct) / 2 else set()


def is_conll(path: Path, kind: str | None, encoding: str | None) -> bool:
    """By its name; or else its lines have equally many fields, and empty lines part them into sentences."""
    format = tables.format_of(path)
    if kind not in (None, "tags") or format in tables.FORMATS - {"tsv"}:
        return False
    if format in CONLL_FORMATS:
        return True
    lines = [line.strip() for _, line in islice(read_lines(path, encoding), SAMPLE) if not line.startswith("#")]
    sentences = len(re.split("\n\n+", "\n".join(lines).strip()))
    lines = list(filter(None, lines))
    if kind and format == "tsv":
        return sentences > 1 and sum(" " in line.partition("\t")[0] for line in lines) < len(lines) / 10
    if kind and sum("\t" in line or bool(ENTITY_TAG.fullmatch(line.split()[-1])) for line in lines) > len(lines) / 2:
        return True
    widths = Counter(0 if "\t" in line and " " in line else len(line.split()) for line in lines)
    is_regular = any(width > 1 and count > 0.9 * len(lines) for width, count in widths.items())
    if kind:  # words with no tags are one column
        is_regular |= sum(len(split_words(line[:100])) == 1 for line in lines) > len(lines) / 2
    return is_regular and (1 if kind else 2) < sentences < len(lines) / 1.5


def split_words(text: str) -> list[str]:
    """Of raw text. As in BERT, each punctuation mark is a word."""
    return pattern(WORD).findall(text)


def fitting_runs(words: Iterable[list[int]], room: int) -> list[list[list[int]]]:
    """A sentence's tokenized words in runs of at most `room` pieces, so that a long one goes on in another sequence."""
    runs: list[list[list[int]]] = [[]]
    used = 0
    for word in words:
        word = word[:room]
        if used + len(word) > room:
            runs.append([])
            used = 0
        runs[-1].append(word)
        used += len(word)
    return runs


def fields_of(line: str, separator: str) -> list[str]:
    line = line.rstrip(" \t\n")
    if re.fullmatch(r'"[^\t]*"(\t"[^\t]*")+', line):  # as R and spreadsheets may write every cell
        return [field[1:-1].replace('""', '"') for field in line.split("\t")]
    return [field.strip(" ") for field in line.split("\t")] if separator == "\t" else re.findall(r"[^ \t]+", line)
