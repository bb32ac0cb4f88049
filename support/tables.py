"""Tables as GLUE and the Hub publish them: TSV and Parquet. A file that was saved some other way goes to an extra."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from support.cli import UserError, first_line

Columns = Sequence[Sequence[str]]  # for each wanted column, the names it may go by
Record = tuple[str, Any]  # where a row stands, for messages, and its values by column; an empty row has none
Row = tuple[str, list[Any]]  # the same with only the wanted values, in the order of their columns

JSON_FORMATS = {"jsonl", "ndjson", "jl", "json"}
FORMATS = {"parquet", "arrow", "tsv", "csv", *JSON_FORMATS}
COMPRESSED = (".gz", ".bz2", ".xz", ".zst")
MAX_DOCUMENT = 256 * 2**20  # characters in a file that is one JSON value
SURROGATE = re.compile("[\ud800-\udfff]")
QUOTED_CELL = re.compile(r'(?<![^\t])"(?:[^"\t]++|"")*+"(?![^\t\n])')


def unpacked_name(path: Path) -> Path:
    """In lower case: A.CSV.gz is a.csv."""
    name = Path(path.name.lower())
    return name.with_suffix("") if name.suffix in COMPRESSED else name


def format_of(path: Path) -> str:
    return unpacked_name(path).suffix[1:]


def read_records(
    path: Path, required: Columns, encoding: str | None, header: Sequence[str] = (), quoted: bool = False
) -> Iterator[Record]:
    """`header` names the columns of a file that has none, and `quoted` says that it uses quotes as CSV does."""
    if format_of(path) in ("parquet", "arrow"):
        return read_arrow(path, required)
    published = None if encoding or path.suffix != ".tsv" else read_tsv(path, required, header, quoted)
    if published:
        return published
    from extras import tables

    return tables.read_records(path, required, encoding, header, quoted)


def read_tsv(path: Path, required: Columns, header: Sequence[str], quoted: bool) -> Iterator[Record] | None:
    """None unless the file is as GLUE's are: UTF-8, with a whole row on each line. Its quotes are text, but in QQP."""

    def lines() -> Iterator[tuple[int, str]]:
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            pieces = iter(lambda: file.readline(2**20), "")
            yield from ((number, line) for number, line in enumerate(pieces, 1) if line.strip())

    first_number, first = next(lines(), (0, ""))
    cells = first.rstrip("\n").split("\t")
    has_header = None not in locate(cells, required)
    names = cells if has_header else list(header)
    if len(set(names)) < max(2, len(names)) or not cells[-1].strip():
        return None
    has_quotes = has_stray_quotes = False
    for number, line in lines():
        is_header_again = has_header and number > first_number and line.split() == first.split()
        if line.count("\t") != len(names) - 1 or is_header_again or not is_plain_text(line):
            return None
        if '"' in line and not has_stray_quotes:
            has_quotes = True
            has_stray_quotes = '"' in QUOTED_CELL.sub("", line)
    uses_quotes = has_quotes and not has_stray_quotes
    if first.startswith('"') or (uses_quotes and not quoted):  # a spreadsheet may have added them
        return None

    def records() -> Iterator[Record]:
        for number, line in lines():
            if uses_quotes:
                line = QUOTED_CELL.sub(lambda cell: cell[0][1:-1].replace('""', '"'), line)
            if number > first_number or not has_header:
                yield f"{path}, line {number}", dict(zip(names, line.rstrip("\n").split("\t"), strict=True))

    return records()


def read_json_text(path: Path, encoding: str | None) -> str:
    """Of a file that is one JSON value, as SQuAD's are."""
    if not encoding and path.stat().st_size <= MAX_DOCUMENT:
        if is_plain_text(text := path.read_text("utf-8-sig", "surrogateescape")):
            return text
    from extras.text import read_text

    return read_text(path, encoding)


def is_plain_text(text: str) -> bool:
    """False for bytes that were not UTF-8, and for the marks that joining files and DOS leave."""
    has_marks = "\0" in text or text.startswith("\ufeff") or text.endswith("\x1a")
    return not has_marks and (text.isascii() or not SURROGATE.search(text))


def parse_json(text: str, path: Path, first_line: int = 1) -> Any:
    try:
        return json.loads(text.rstrip(), strict=False)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise UserError(f"{path}, line {line}: invalid or cut-off JSON ({error.msg})") from None


# Columns.


def simplified(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.casefold())


def locate(names: Sequence[str], columns: Columns) -> list[int | None]:
    """The index of each column among `names`: by its exact name, or else whatever the case and spacing."""
    loose = [simplified(name) for name in names]
    found: list[int | None] = []
    for aliases in columns:
        matches = [names.index(alias) for alias in aliases if alias in names]
        matches += [loose.index(simplified(alias)) for alias in aliases if simplified(alias) in loose]
        found.append(matches[0] if matches else None)
    return found


class MissingColumn(UserError):
    def __init__(self, where: object, names: Sequence[str], columns: Columns) -> None:
        missing = next(aliases[0] for aliases, at in zip(columns, locate(names, columns), strict=True) if at is None)
        super().__init__(f"{where} has no column {missing!r}; its columns are {', '.join(names)[:200] or 'none'}")


def picked(records: Iterable[Record], columns: Columns, required: int) -> Iterator[Row]:
    """Of the rows that are not empty. Each must have the first `required` columns; any other reads as None."""
    names: list[str] = []
    at: list[int | None] = []
    for where, fields in records:
        if not fields:
            continue
        if list(fields) != names:
            names = list(fields)
            at = locate(names, columns)
        if None in at[:required]:
            raise MissingColumn(where, names, columns)
        yield where, [None if i is None else fields[names[i]] for i in at]


# Parquet and Arrow.


def read_arrow(path: Path, required: Columns) -> Iterator[Record]:
    import pyarrow
    import pyarrow.parquet

    try:
        with path.open("rb") as file:
            if format_of(path) == "parquet":
                reader = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
                schema = reader.schema_arrow
                batches = reader.iter_batches(batch_size=32)
            elif file.peek(6).startswith(b"ARROW1"):
                reader = pyarrow.ipc.open_file(file)
                schema = reader.schema
                batches = map(reader.get_batch, range(reader.num_record_batches))
            else:
                batches = pyarrow.ipc.open_stream(file)
                schema = batches.schema
            if None in locate(schema.names, required):
                raise MissingColumn(path, schema.names, required)
            info = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {})
            classes = class_names(info)
            rows = (name_classes(row, classes) for batch in batches for row in batch.to_pylist())
            yield from ((f"{path}, row {number}", row) for number, row in enumerate(rows, 1))
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise UserError(f"{path} cannot be read as {format_of(path)}: {first_line(error)}") from None


def class_names(info: dict[str, Any]) -> dict[str, list[str]]:
    """The Hub stores classes as integers, with their names in the data set's `info`."""
    found = {}
    for column, kind in info.get("features", {}).items():
        kind = kind[0] if isinstance(kind, list) else kind.get("feature", kind)  # of a column of lists, its items'
        if isinstance(kind.get("names"), list):
            found[column] = kind["names"]
    return found


def name_classes(row: dict[str, Any], classes: Mapping[str, list[str]]) -> dict[str, Any]:
    for column, names in classes.items():
        if isinstance(row.get(column), list):
            row[column] = [names[item] if item in range(len(names)) else item for item in row[column]]
        elif row.get(column) in range(len(names)):
            row[column] = names[row[column]]
        elif row.get(column) == -1:
            row[column] = None
    return row
