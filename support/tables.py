"""Reading rows from CSV, TSV, JSON, JSON Lines, Parquet and Arrow files."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from support.cli import UserError, first_line
from support.columns import Columns, MissingColumn, locate
from support.separated import read_separated
from support.text import parse_json, read_lines, read_text, unpacked_name

Record = tuple[str, Any]  # where a row stands, for messages, and its values by column; an empty row has none
Row = tuple[str, list[Any]]  # the same with only the wanted values, in the order of their columns

JSON_FORMATS = {"jsonl", "ndjson", "jl", "json"}
FORMATS = {"parquet", "arrow", "tsv", "csv", *JSON_FORMATS}


def format_of(path: Path) -> str:
    return unpacked_name(path).suffix[1:]


def read_records(
    path: Path, required: Columns, encoding: str | None, default_header: Sequence[str] = (), quoted: bool = False
) -> Iterator[Record]:
    """`default_header` names the columns of a file with no header, and `quoted` says that a TSV may well use quotes."""
    if format_of(path) in ("parquet", "arrow"):
        return read_arrow(path, required)
    if format_of(path) in JSON_FORMATS:
        return json_objects(path, required, encoding)
    return read_separated(path, required, encoding, default_header, quoted)


def read_table(path: Path, columns: Columns, required: int, encoding: str | None) -> Iterator[Row]:
    return picked(read_records(path, columns[:required], encoding), columns, required)


def picked(records: Iterable[Record], columns: Columns, required: int) -> Iterator[Row]:
    """Of the rows that are not empty. Each must have the first `required` columns; any other reads as None."""
    names: list[str] = []
    at: list[int | None] = []
    for where, fields in records:
        if not isinstance(fields, Mapping):
            raise UserError(f"{where}: expected a JSON object with a {columns[0][0]!r} key")
        if not fields:
            continue
        if list(fields) != names:
            names = list(fields)
            at = locate(names, columns)
        if None in at[:required]:
            raise MissingColumn(where, names, columns)
        yield where, [None if i is None else fields[names[i]] for i in at]


# JSON.


def json_objects(path: Path, required: Columns, encoding: str | None) -> Iterator[Record]:
    """The values of a JSON Lines file, or the items of a file that is one JSON value."""
    is_first = True
    for number, line in read_lines(path, encoding):
        if not line.strip():
            continue
        if is_first and (line.lstrip().startswith("[") or not line.rstrip().endswith("}")):
            yield from items_of(parse_json(read_text(path, encoding), path), str(path), required)
            return
        is_first = False
        yield from items_of(parse_json(line, path, number), f"{path}, line {number}", required)


def items_of(value: Any, where: str, required: Columns) -> list[Record]:
    """A list's, also if that is wrapped, as in {"data": [...]}; or else the value itself."""
    if isinstance(value, dict) and required[0][0] not in value and locate(list(value), required)[0] is None:
        lists = [one for one in value.values() if isinstance(one, list) and one and isinstance(one[0], dict)]
        value = lists[0] if len(lists) == 1 else value
    if isinstance(value, list):
        return [(f"{where}, item {place}", item) for place, item in enumerate(value, 1)]
    return [(where, value)]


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
            classes = class_names(schema)
            rows = (name_classes(row, classes) for batch in batches for row in batch.to_pylist())
            yield from ((f"{path}, row {number}", row) for number, row in enumerate(rows, 1))
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise UserError(f"{path} cannot be read as {format_of(path)}: {first_line(error)}") from None


def class_names(schema: Any) -> dict[str, list[str]]:
    """The Hub stores classes as integers, with their names in the schema."""
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    found = {}
    for column, kind in features.items():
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
