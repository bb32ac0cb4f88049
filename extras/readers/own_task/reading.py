"""The step that reads: any file or folder of a user's task, as rows of named cells. It gives no cell a meaning."""

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any

from extras.readers import conll
from extras.readers.splits import joining_advice, note_unused
from extras.readers.tables import (
    CONLL_FORMATS,
    FORMATS,
    WORKBOOKS,
    Columns,
    Layout,
    MissingColumn,
    Row,
    class_names,
    format_of,
    header_among,
    locate,
    named_rows,
    read_rows,
    without_header,
)
from extras.readers.text import is_binary, read_lines, read_pieces
from support.cli import UserError, first_line, listed
from support.examples import KEPT
from support.files import read_json

SAMPLE = 1000  # rows, from which the columns are told
TAG_FILES = ("dataset_info.json", "labels.txt")
FASTTEXT_LABEL = re.compile(r"(?<!\S)__label__(\S+)")


@dataclass(frozen=True)
class Table:
    path: Path
    records: Callable[[], Iterator[Row]]  # from the first row, each time that it is called
    is_by_word: bool = False  # whether the file has a line for each word. A row then has a list for each column

    @cached_property
    def sample(self) -> list[dict[str, Any]]:
        return [fields for _, fields in islice(self.records(), SAMPLE) if fields]

    @cached_property
    def names(self) -> list[str]:
        return list(dict.fromkeys(name for fields in self.sample for name in fields))

    def cells(self, name: str | None) -> list[Any]:
        """Those of the sample that are not empty."""
        return [fields[name] for fields in self.sample if name in fields and fields[name] not in (None, "")]


def name_in(table: Table, names: Sequence[str]) -> str | None:
    (at,) = locate(table.names, [names])
    return None if at is None else table.names[at]


def open_table(path: Path, wanted: Columns, named: Sequence[str], kind: str | None, encoding: str | None) -> Table:
    """The header is the line that names the `wanted` columns: the texts, and the labels if the file must have them.

    If they are numbers, there is no header. Flags have `named` some, and have given the `kind` unless it is None.
    """
    if path.is_dir():
        return Table(path, partial(documents, path, files_by_class(path, encoding), encoding))
    if format_of(path) in WORKBOOKS and is_binary(path):
        return Table(path, read_workbook(path, wanted).__iter__)
    if format_of(path) not in FORMATS and not wanted[0][0].isdecimal():
        if any(FASTTEXT_LABEL.search(line) for _, line in islice(read_lines(path, encoding), 1)):
            return Table(path, partial(fasttext_lines, path, encoding))
    if conll.is_conll(path, kind, encoding):
        file = conll.ConllFile.of(path, named, encoding)
        return Table(path, partial(file.records, encoding), is_by_word=True)
    if kind == "tags" and format_of(path) not in FORMATS:
        if wanted[1:]:
            raise UserError(f"{path} has lines of text, and no tags to learn. If it is CoNLL, end its name in .conll")
        print(f"{path}: each line is a text to tag. If the file is CoNLL, end its name in .conll")
        return Table(path, partial(text_lines, path, wanted[0][0] if named else "text", encoding))
    return Table(path, partial(read_rows, path, wanted, encoding, quoted=True))


def splits_like(table: Table, train: Table, encoding: str | None) -> bool:
    """Whether a file with no header was read as fewer columns than the train file, although it has them all."""
    width = len(train.names)
    with contextlib.suppress(UserError):
        if train.names[:1] == ["1"] and not train.is_by_word and len(table.names) < width:
            return without_header(table.path, width, encoding) == without_header(train.path, width, encoding)
    return False


def text_lines(path: Path, column: str, encoding: str | None) -> Iterator[Row]:
    for number, line in read_lines(path, encoding):
        yield f"{path}, line {number}", {column: line.rstrip("\n")} if line.strip() else {}


def fasttext_lines(path: Path, encoding: str | None) -> Iterator[Row]:
    for number, line in read_lines(path, encoding):
        if line.strip():
            labels = FASTTEXT_LABEL.findall(line)
            label = labels if len(labels) > 1 else next(iter(labels), None)
            yield f"{path}, line {number}", {"text": FASTTEXT_LABEL.sub("", line).strip(), "label": label}


def read_workbook(path: Path, wanted: Columns) -> list[Row]:
    """The one sheet that has the wanted columns."""
    try:
        from python_calamine import CalamineError, load_workbook
    except ImportError:
        raise UserError(f"{path} is a workbook: save it as CSV, or pip install python-calamine") from None
    try:
        book = load_workbook(path)
        cells = {name: book.get_sheet_by_name(name).to_python(skip_empty_area=False) for name in book.sheet_names}
    except CalamineError as error:
        raise UserError(f"{path} cannot be read as a workbook: {first_line(error)}") from None
    sheets = {name: [list(map(shown, row)) for row in rows] for name, rows in cells.items() if rows}
    layouts = {}
    for name, rows in sheets.items():
        tops = [Layout(number, "", [cell.strip() for cell in row]) for number, row in enumerate(rows[:20], 1)]
        if layout := header_among([Layout.numbered("", len(rows[0])), *tops], wanted):
            layouts[name] = layout
    if not layouts:
        raise MissingColumn(path, next((rows[0] for rows in sheets.values()), []), wanted)
    if len(layouts) > 1:
        raise UserError(f"{path} has the sheets {listed(list(layouts))}: save each as a file, such as train.csv")
    ((name, layout),) = layouts.items()
    note_unused([f"the sheet {other!r} of {path}" for other in sheets if other != name])
    return list(named_rows(path, islice(enumerate(sheets[name], 1), layout.skip, None), layout, wanted))


def shown(cell: object) -> str:
    """As in a CSV that is saved from the workbook, where all numbers are floats."""
    return str(cell).removesuffix(".0") if isinstance(cell, float) else str(cell)


def files_by_class(folder: Path, encoding: str | None) -> list[Path]:
    """The text files in the folders of `folder`."""
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    paths = [path for path in paths if not re.search(r"(^|/)(\.|__MACOSX)", path.relative_to(folder).as_posix())]
    texts = dict.fromkeys(path for path in paths if path.parent != folder and not is_binary(path, encoding))
    if not texts or any(format_of(path) in {*FORMATS, *CONLL_FORMATS} for path in texts):
        advice = "add one, name a single file, or give each class a folder of text files"
        raise UserError(f"--data {folder} has no train file, such as train.csv: {advice}. {joining_advice()}")
    note_unused([str(path) for path in paths if path not in texts])
    return list(texts)


def documents(folder: Path, paths: list[Path], encoding: str | None) -> Iterator[Row]:
    for path in paths:
        name = path.relative_to(folder)
        text = ""
        for _, piece in read_pieces(path, encoding):
            text += piece[: KEPT - len(text)]
        yield str(path), {"file": name.as_posix(), "text": text, "label": name.parts[0]}


def by_sentence(table: Table, column: str) -> Table:
    """A table that has a word a row, with a row for each sentence. An empty cell of `column` goes on with the last."""
    if not (group := name_in(table, [column])):
        raise MissingColumn(table.path, table.names, [[column]])

    def records() -> Iterator[Row]:
        start = ""
        words: list[dict[str, Any]] = []
        for where, fields in table.records():
            if words and fields.get(group) not in (None, "", words[0].get(group)):
                yield start, {name: [word.get(name) for word in words] for name in words[0]}
                words = []
            if fields:
                start = start if words else where
                words.append(fields)
        if words:
            yield start, {name: [word.get(name) for word in words] for name in words[0]}

    return Table(table.path, records, is_by_word=True)


def tag_names(path: Path, column: str | None) -> dict[str, str]:
    """By their numbers, from the Hub's record of the data set beside `path`, or from a file with a name a line."""
    info, lines = (path.with_name(name) for name in TAG_FILES)
    names = class_names(read_json(info)).get(column or "", []) if info.exists() else []
    if not names and lines.exists():
        names = [line.strip() for _, line in read_lines(lines) if line.strip()]
    return {str(number): name for number, name in enumerate(names)}
