"""CoNLL files: a word a line, in columns, and an empty line after each sentence."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from support import tables
from support.cli import UserError
from support.columns import Columns, locate
from support.text import read_lines

FORMATS = {"conll", "conllu", "conll03", "conll2003", "iob", "iob2", "bio"}
SAMPLE = 5000  # lines, from which the columns are told
WORD_NAMES = ("tokens", "words", "token", "word", "form", "text")
TAG_NAMES = ("tags", "ner_tags", "labels", "tag", "ner_tag", "ner", "label", "upos", "pos_tags", "pos")
PLACE = re.compile(r"\d+([-.]\d+)?")
ENTITY_TAG = re.compile(r"O|[BIESLU][-_].+", re.IGNORECASE)


class Layout(NamedTuple):
    has_tabs: bool
    names: list[str]  # its header's, or numbers
    header_line: int
    is_numbered: bool  # whether each word's line starts with its place in the sentence


def is_conll(path: Path, encoding: str | None) -> bool:
    """Of a file with tags. A TSV is, if it has empty lines between its rows and most first cells are one word."""
    if tables.format_of(path) != "tsv":
        return tables.format_of(path) not in tables.FORMATS
    lines = [line.strip() for _, line in islice(read_lines(path, encoding), SAMPLE)]
    several_words = sum(" " in line.partition("\t")[0] for line in lines if not line.startswith("#"))
    return "\n\n" in "\n".join(lines).strip() and several_words < len(lines) / 10


def fields_of(line: str, has_tabs: bool) -> list[str]:
    line = line.rstrip(" \t\n")
    return [field.strip(" ") for field in line.split("\t")] if has_tabs else re.findall(r"[^ \t]+", line)


def layout_of(path: Path, named: Sequence[str], encoding: str | None) -> Layout:
    """`named` are the columns that the user asked for."""
    lines = [(n, line) for n, line in islice(read_lines(path, encoding), SAMPLE) if line.strip() and line[0] != "#"]
    if not lines:
        raise UserError(f"{path} has no words")
    has_tabs = sum("\t" in line for _, line in lines) > len(lines) / 2
    rows = [fields_of(line, has_tabs) for _, line in lines]
    ((width, _),) = Counter(map(len, rows)).most_common(1)
    is_numbered = width > 2 and sum(bool(PLACE.fullmatch(row[0])) for row in rows) > 0.8 * (len(rows) - 1)
    wanted: Columns = [[name] for name in named if not name.isdecimal()] or [WORD_NAMES, TAG_NAMES]
    if len(rows[0]) == width and None not in locate(rows[0], wanted):
        return Layout(has_tabs, rows[0], lines[0][0], is_numbered)
    return Layout(has_tabs, [str(number + 1) for number in range(width)], 0, is_numbered)


def read_sentences(path: Path, layout: Layout, encoding: str | None) -> Iterator[tables.Record]:
    """Each as a list for each column. Comments, -DOCSTART- and CoNLL-U's lines such as 3-4 and 8.1 are no words."""
    words: list[list[str]] = []
    start = 0
    for number, line in read_lines(path, encoding):
        fields = fields_of(line, layout.has_tabs)
        is_whole = len(fields) == len(layout.names)
        is_comment = line.startswith("#") and (layout.is_numbered or not is_whole or "=" in fields[1:])
        if number == layout.header_line or line.startswith("-DOCSTART-") or (is_comment and not words):
            continue
        if words and (not line.strip() or (layout.is_numbered and fields[0] == "1" and words[-1][0] != "0")):
            yield f"{path}, line {start}", by_column(words, layout)
            words = []
        if not line.strip() or (layout.is_numbered and re.fullmatch(r"\d+[-.]\d+|#.*", fields[0])):
            continue
        if not is_whole:
            raise UserError(f"{path}, line {number}: {len(fields)} fields where the file has {len(layout.names)}")
        start = start if words else number
        words.append(fields)
    if words:
        yield f"{path}, line {start}", by_column(words, layout)


def by_column(words: list[list[str]], layout: Layout) -> dict[str, list[str]]:
    return {name: [fields[at] for fields in words] for at, name in enumerate(layout.names)}


def usual_columns(path: Path, layout: Layout, encoding: str | None) -> tuple[Sequence[str], Sequence[str]]:
    """The word is first, or follows its number. The tag is the last column of BIO tags; else UPOS, or the last."""
    if layout.header_line:
        return WORD_NAMES, TAG_NAMES
    word, *others = layout.names[layout.is_numbered :]
    sentences = [sentence for _, sentence in islice(read_sentences(path, layout, encoding), 200)]
    marked = [name for name in others if all(ENTITY_TAG.fullmatch(tag) for one in sentences for tag in one[name])]
    fallback = ["4"] if layout.is_numbered and len(layout.names) == 10 else others
    return [word], (marked or fallback or TAG_NAMES)[-1:]
