"""Reading named columns from CSV, TSV, JSON Lines, Parquet and Arrow files."""

import csv
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from support.cli import UserError, first_line
from support.text import MAX_RECORD, parse_json, read_lines, read_text

Columns = Sequence[Sequence[str]]  # for each wanted column, the names it may go by
Row = tuple[str, list[Any]]  # where the row stands, for messages, and its values in the order of the columns

SEPARATORS = "\t,;|"
FORMATS = {"parquet", "arrow", "jsonl", "ndjson", "json", "tsv", "csv"}


def format_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix[1:]


def read_table(
    path: Path,
    columns: Columns,
    required: int,
    encoding: str | None,
    default_header: Sequence[str] = (),
    quoted: bool = False,
) -> Iterator[Row]:
    """The rows of a table. It must have the first `required` columns; any other that it lacks reads as None.

    `default_header` names the columns of a file with no header, and `quoted` says that a TSV is known to use quotes.
    """
    if format_of(path) in ("parquet", "arrow"):
        return read_arrow(path, columns, required)
    if format_of(path) in ("jsonl", "ndjson", "json"):
        return read_objects(json_objects(path, encoding), columns, required)
    return read_separated(path, columns, required, encoding, default_header, quoted)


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


# JSON.


def json_objects(path: Path, encoding: str | None) -> Iterator[tuple[str, Any]]:
    """The values of a JSON Lines file, or of a file that is one JSON array."""
    for number, line in read_lines(path, encoding):
        if line.lstrip().startswith("["):
            if path.stat().st_size > MAX_RECORD:
                raise UserError(f"{path} is one JSON array of over {MAX_RECORD:,} bytes: save it as JSON Lines")
            for place, item in enumerate(parse_json(read_text(path, encoding), path), 1):
                yield f"{path}, item {place}", item
            return
        if line.strip():
            yield f"{path}, line {number}", parse_json(line, path, number)


def read_objects(objects: Iterable[tuple[str, Any]], columns: Columns, required: int) -> Iterator[Row]:
    for where, fields in objects:
        if not isinstance(fields, Mapping):
            raise UserError(f"{where}: expected a JSON object with a {columns[0][0]!r} key")
        names = list(fields)
        at = locate(names, columns)
        if None in at[:required]:
            raise MissingColumn(where, names, columns)
        yield where, [None if i is None else fields[names[i]] for i in at]


# Parquet and Arrow.


def read_arrow(path: Path, columns: Columns, required: int) -> Iterator[Row]:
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
            if None in locate(schema.names, columns[:required]):
                raise MissingColumn(path, schema.names, columns)
            classes = class_names(schema)
            rows = (name_classes(row, classes) for batch in batches for row in batch.to_pylist())
            yield from read_objects(((f"{path}, row {i}", row) for i, row in enumerate(rows, 1)), columns, required)
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise UserError(f"{path} cannot be read as {format_of(path)}: {first_line(error)}") from None


def class_names(schema: Any) -> dict[str, list[str]]:
    """The Hub stores classes as integers, with their names in the schema."""
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    return {column: kind["names"] for column, kind in features.items() if isinstance(kind, dict) and "names" in kind}


def name_classes(row: dict[str, Any], classes: Mapping[str, list[str]]) -> dict[str, Any]:
    for column, names in classes.items():
        if row.get(column) in range(len(names)):
            row[column] = names[row[column]]
        elif row.get(column) == -1:
            row[column] = None
    return row


# CSV and TSV.


def read_separated(
    path: Path, columns: Columns, required: int, encoding: str | None, default_header: Sequence[str], quoted: bool
) -> Iterator[Row]:
    csv.field_size_limit(MAX_RECORD)
    skip, separator, names = find_header(path, columns[:required], encoding, default_header)
    lines = islice(read_lines(path, encoding), skip, None)
    rows: Iterator[tuple[int, list[str]]]
    if separator == "\t" and not uses_quotes(path, encoding, skip, len(names), quoted):
        rows = ((number, line.rstrip("\n").split("\t")) for number, line in lines)
    else:
        rows = split_quoted(path, (line for _, line in lines), separator, skip)
    at = locate(names, columns)
    needed = max(i for i in at[:required] if i is not None) + 1
    for number, cells in rows:
        if not "".join(cells).strip() or [cell.strip() for cell in cells[: len(names)]] == names:
            continue  # an empty row, or the header again in concatenated files
        if len(cells) < needed or "".join(cells[len(names) :]).strip():
            raise UserError(f"{path}, line {number}: {len(cells)} fields where the header has {len(names)}")
        cell_at = dict(enumerate(cells))
        yield f"{path}, line {number}", [None if i is None else cell_at.get(i, "") for i in at]


def find_header(
    path: Path, columns: Columns, encoding: str | None, default_header: Sequence[str]
) -> tuple[int, str, list[str]]:
    """The lines before the first row, the separator and the column names. Titles above the header are passed over."""
    splits = []
    for number, line in islice(read_lines(path, encoding), 20):
        if line.strip(SEPARATORS + " \n"):
            # A header of one column splits alike by all, so the likeliest separator comes first.
            for separator in "," + SEPARATORS if format_of(path) == "csv" else SEPARATORS:
                cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
                splits.append((number, separator, [cell.strip() for cell in cells]))
    if not splits:
        raise UserError(f"{path} is empty")
    for number, separator, names in splits:
        if None not in locate(names, columns):
            while not names[-1]:
                names.pop()
            return number, separator, names
    for number, separator, cells in splits:
        if default_header and len(cells) >= len(default_header):
            return number - 1, separator, list(default_header)
    raise MissingColumn(path, max((names for n, _, names in splits if n == splits[0][0]), key=len), columns)


def split_quoted(path: Path, lines: Iterable[str], separator: str, skip: int) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(lines, delimiter=separator, strict=True, skipinitialspace=True)
    number = skip + 1
    try:
        for cells in reader:
            yield number, cells
            number = skip + reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{path}, line {number}: unbalanced quotes ({error})") from None


def uses_quotes(path: Path, encoding: str | None, skip: int, width: int, expected: bool) -> bool:
    """In GLUE's TSVs a quote is text; spreadsheets and QQP use it as CSV does. The first 20,000 lines decide."""
    lines = [line for _, line in islice(read_lines(path, encoding), skip + 20_000)]
    if skip and lines[skip - 1].startswith('"'):  # the header is quoted too
        return True
    text = "".join(lines[skip:])
    quoted_field = re.compile(r'(?<![^\t\n])"(?:[^"]++|"")*+"(?![^\t\n])')
    fields = quoted_field.findall(text)
    rest = quoted_field.sub("", text)
    if '"' in rest:
        return False
    if not fields:
        return expected
    if any("\n" in field for field in fields):  # a cell of several lines, unless each line is a whole row by itself
        return not all(line.count("\t") == width - 1 for line in text.split("\n") if line.strip())
    needed_quotes = any('"' in field[1:-1] or "\t" in field for field in fields)
    every_row = all('"' in line for line in text.split("\n") if line.strip())
    return expected or needed_quotes or every_row or all("," in field for field in fields)
