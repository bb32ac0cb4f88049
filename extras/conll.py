"""CoNLL and CoNLL-U files: a word a line, in columns, and an empty line after each sentence."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from extras.tables import Layout, header_among
from extras.text import read_lines
from support import tables
from support.cli import UserError

FORMATS = {"conll", "conllu", "conll03", "conll2003", "iob", "iob2", "bio"}
SAMPLE = 5000  # lines, from which the columns are told
WORD_NAMES = ("tokens", "words", "token", "word", "form", "text")
TAG_NAMES = ("tags", "ner_tags", "labels", "tag", "ner_tag", "ner", "label", "upos", "pos_tags", "pos")
PLACE = re.compile(r"\d+([-.]\d+)?")
ENTITY_TAG = re.compile(r"O|[BIESLU][-_].+", re.IGNORECASE)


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
        is_numbered = width > 2 and sum(bool(PLACE.fullmatch(row[0])) for row in rows) > 0.8 * (len(rows) - 1)
        wanted: tables.Columns = [[name] for name in named if not name.isdecimal()] or [WORD_NAMES, TAG_NAMES]
        header = header_among([Layout(lines[0][0], separator, rows[0])] if len(rows[0]) == width else [], wanted)
        return cls(path, header or Layout.numbered(separator, width), is_numbered)

    def sentences(self, lines: Iterable[tuple[int, str]]) -> Iterator[list[WordLine]]:
        """Comments, -DOCSTART- and CoNLL-U's lines such as 3-4 and 8.1 are no words."""
        width = len(self.layout.names)
        words: list[WordLine] = []
        multiword = None
        for number, line in lines:
            fields = fields_of(line, self.layout.separator)
            is_comment = line.startswith("#") and (self.is_numbered or len(fields) != width or "=" in fields[1:])
            if number == self.layout.skip or line.startswith("-DOCSTART-") or (is_comment and not words):
                continue
            if words and (not line.strip() or (self.is_numbered and fields[0] == "1" and words[-1].fields[0] != "0")):
                yield words
                words = []
            if not line.strip() or (self.is_numbered and re.fullmatch(r"\d+\.\d+|#.*", fields[0])):
                continue
            if self.is_numbered and re.fullmatch(r"\d+-\d+", fields[0]):
                multiword = fields
                continue
            if len(fields) != width:
                raise UserError(f"{self.path}, line {number}: {len(fields)} fields where the file has {width}")
            words.append(WordLine(number, fields, multiword))
            multiword = None
        if words:
            yield words

    def records(self, encoding: str | None) -> Iterator[tables.Record]:
        """Each sentence as a row that has a list for each column."""
        for words in self.sentences(read_lines(self.path, encoding)):
            columns = {name: [word.fields[at] for word in words] for at, name in enumerate(self.layout.names)}
            yield f"{self.path}, line {words[0].number}", columns

    def usual_columns(self, encoding: str | None) -> tuple[Sequence[str], Sequence[str]]:
        """The word is first, or follows its number. The tag is the last column of BIO tags; else UPOS, or the last."""
        if self.layout.skip:
            return WORD_NAMES, TAG_NAMES
        word, *others = self.layout.names[self.is_numbered :]
        sample = [sentence for _, sentence in islice(self.records(encoding), 200)]
        marked = [name for name in others if all(ENTITY_TAG.fullmatch(tag) for one in sample for tag in one[name])]
        fallback = ["4"] if self.is_numbered and len(self.layout.names) == 10 else others
        return [word], (marked or fallback or TAG_NAMES)[-1:]


def is_conll(path: Path, encoding: str | None) -> bool:
    """Of a file with tags. A TSV is, if it has empty lines between its rows and most first cells are one word."""
    if tables.format_of(path) != "tsv":
        return tables.format_of(path) not in tables.FORMATS
    lines = [line.strip() for _, line in islice(read_lines(path, encoding), SAMPLE)]
    several_words = sum(" " in line.partition("\t")[0] for line in lines if not line.startswith("#"))
    return "\n\n" in "\n".join(lines).strip() and several_words < len(lines) / 10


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
    return [field.strip(" ") for field in line.split("\t")] if separator == "\t" else re.findall(r"[^ \t]+", line)
