"""From a file to rows of named cells: CSV and TSV as people save them, JSON, JSON Lines, Parquet and Arrow."""

import contextlib
import csv
import json
import re
import shlex
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from extras.readers.text import COMPRESSED, MAX_RECORD, read_lines, read_text
from support.cli import UserError, first_line
from support.files import Record

Columns = Sequence[Sequence[str]]  # for each wanted column, the names it may go by
Row = tuple[str, Record]  # where it stands, for messages, and its cells by column; an empty row has none
Cells = tuple[int, list[str]]  # of a row, after the number of its line

JSON_FORMATS = {"jsonl", "ndjson", "jl", "json"}
FORMATS = {"parquet", "arrow", "tsv", "csv", *JSON_FORMATS}
WORKBOOKS = {"xlsx", "xlsm", "xlsb", "xls", "ods"}
CONLL_FORMATS = {"conll", "conllu", "conll03", "conll2003", "iob", "iob2", "bio", "bioes", "bmes"}
SEPARATORS = "\t,;|"
QUOTED_IN_TSV = re.compile(r'(?<![^\t\n])"(?:[^"]++|"")*+"(?![^\t\n])')
REQUOTE = "import csv, sys; csv.writer(sys.stdout).writerows(csv.reader(sys.stdin, delimiter={!r}, quotechar=chr(39)))"


def unpacked_name(path: Path) -> Path:
    """In lower case: A.CSV.gz is a.csv."""
    name = Path(path.name.lower())
    return name.with_suffix("") if name.suffix in COMPRESSED else name


def format_of(path: Path) -> str:
    return unpacked_name(path).suffix[1:]


def read_rows(
    path: Path, required: Columns, encoding: str | None, default_header: Sequence[str] = (), quoted: bool = False
) -> Iterator[Row]:
    """`default_header` names the columns of a file with no header, and `quoted` says that a TSV may well use quotes."""
    if format_of(path) in ("parquet", "arrow"):
        return read_arrow(path, required)
    if format_of(path) in JSON_FORMATS:
        return json_objects(path, required, encoding)
    return read_separated(path, required, encoding, default_header, quoted)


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


def picked(rows: Iterable[Row], columns: Columns, required: int) -> Iterator[tuple[str, list[Any]]]:
    """The wanted cells of the rows that are not empty. Only the first `required` columns must be there."""
    names: list[str] = []
    at: list[int | None] = []
    for where, fields in rows:
        if not fields:
            continue
        if list(fields) != names:
            names = list(fields)
            at = locate(names, columns)
        if None in at[:required]:
            raise MissingColumn(where, names, columns)
        yield where, [None if i is None else fields[names[i]] for i in at]


# Finding the header.


class Layout(NamedTuple):
    skip: int  # lines before the first row
    separator: str
    names: list[str]  # the header's, or numbers from 1
    quotes_all_text: bool = False  # as its header shows

    @classmethod
    def numbered(cls, separator: str, width: int) -> "Layout":
        return cls(0, separator, [str(number + 1) for number in range(width)])


def header_among(candidates: Iterable[Layout], columns: Columns) -> Layout | None:
    """The first of these lines that names all the wanted columns. Every reader tells a header by this."""
    return next((layout for layout in candidates if None not in locate(layout.names, columns)), None)


def find_header(path: Path, columns: Columns, encoding: str | None, default_header: Sequence[str]) -> Layout:
    """Titles above the header are passed over."""
    candidates = []
    for number, line in islice(read_lines(path, encoding), 20):
        if line.strip(SEPARATORS + " \n"):
            # A header of one column splits alike by all, so the likeliest separator comes first.
            for separator in "," + SEPARATORS if format_of(path) == "csv" else SEPARATORS:
                cells = next(csv.reader([line[:100_000]], delimiter=separator, skipinitialspace=True))
                candidates.append(Layout(number, separator, [cell.strip() for cell in cells], line.startswith('"')))
    if not candidates:
        raise UserError(f"{path} is empty")
    if header := header_among(candidates, columns):
        while not header.names[-1]:
            header.names.pop()
        return header
    for layout in candidates:
        if default_header and len(layout.names) >= len(default_header):
            return Layout(layout.skip - 1, layout.separator, list(default_header))
    first_line = [layout.names for layout in candidates if layout.skip == candidates[0].skip]
    raise MissingColumn(path, max(first_line, key=len), columns)


def without_header(path: Path, needed: int, encoding: str | None) -> Layout:
    """The separator is the one that gives the first rows enough columns, and most nearly the same number."""
    lines = [line[:100_000] for _, line in islice(read_lines(path, encoding), 200)]
    is_csv = format_of(path) == "csv"
    found = {}
    for separator in SEPARATORS:
        quote = None if separator == "\t" and not is_csv else '"'
        with contextlib.suppress(csv.Error):
            rows = csv.reader(lines, delimiter=separator, skipinitialspace=True, quotechar=quote)
            widths = Counter(len(cells) for cells in rows if any(map(str.strip, cells)))
            for width, count in widths.most_common(1):
                if width >= needed:
                    found[separator] = (width > 1 and count / widths.total(), width)
    if not found:
        raise UserError(f"{path} has no column {needed} when split at tabs, commas, semicolons or bars")
    separator = max(",;\t|" if is_csv else SEPARATORS, key=lambda one: found.get(one, (-1,))[0])
    if "\t" in found and (not is_csv or found["\t"][0]):
        separator = "\t"
    elif separator == "," and found[","][0] and found.get(";", (0,))[0] == found[","][0]:
        raise UserError(f"{path} splits alike by commas and by semicolons: give it a header, and name its columns")
    return Layout.numbered(separator, found[separator][1])


# The rows of CSV and TSV.


def read_separated(
    path: Path, required: Columns, encoding: str | None, default_header: Sequence[str], quoted: bool
) -> Iterator[Row]:
    """Columns that are wanted by number, from 1, are those of a file with no header."""
    csv.field_size_limit(MAX_RECORD)
    if all(aliases[0].isdecimal() for aliases in required):
        layout = without_header(path, max(int(aliases[0]) for aliases in required), encoding)
    else:
        layout = find_header(path, required, encoding, default_header)
    lines = islice(read_lines(path, encoding), layout.skip, None)
    if layout.separator == "\t" and not uses_quotes(path, encoding, layout, quoted):
        rows = ((number, line.rstrip("\n").split("\t") if line != "\n" else []) for number, line in lines)
        return named_rows(path, rows, layout, required)
    return named_rows(path, split_quoted(path, (line for _, line in lines), layout), layout, required)


def named_rows(path: Path, rows: Iterable[Cells], layout: Layout, required: Columns) -> Iterator[Row]:
    names = layout.names
    keys = distinct(names)
    needed = max(i for i in locate(names, required) if i is not None) + 1
    first_of_width: dict[int, Cells] = {}
    for number, cells in rows:
        if not any(map(str.strip, cells)):
            if len(cells) >= len(names) or len(names) == 1:  # an empty row, and not just an empty line
                yield f"{path}, line {number}", {}
            continue
        if layout.skip and len(names) > 1 and [cell.strip() for cell in cells[: len(names)]] == names:
            continue  # the header again, in files that were joined
        if len(cells) < needed or any(map(str.strip, cells[len(names) :])):
            raise wrong_width(path, number, cells, layout)
        first_of_width.setdefault(len(cells), (number, cells))
        widest = max(first_of_width)
        if len(first_of_width) > 1 and widest > len(names):  # empty cells at the end are harmless if all rows agree
            raise wrong_width(path, *first_of_width[widest], layout)
        yield f"{path}, line {number}", dict(zip(keys, cells + [""] * len(keys), strict=False))


def wrong_width(path: Path, number: int, cells: list[str], layout: Layout) -> UserError:
    wanted = len(layout.names)
    message = f"{path}, line {number}: {len(cells)} fields where the table has {wanted}"
    if any(cell.startswith("'") for cell in cells):
        command = f'python -c "{REQUOTE.format(layout.separator)}" < {shlex.quote(str(path))} > NEW.csv'
        message += f". Single quotes do not count as quotes. If the file uses them so, convert it: {command}"
    elif len(cells) > wanted:
        removal = f"cut -f 1-{wanted} FILE > NEW_FILE drops them" if layout.separator == "\t" else "delete them"
        message += f". A text that holds {layout.separator!r} needs double quotes"
        message += f". If the further fields are notes, {removal}"
    return UserError(message)


def distinct(names: Iterable[str]) -> list[str]:
    """A name that is taken gets a number: a, a_2."""
    found: list[str] = []
    for name in names:
        candidates = (f"{name}_{number}" for number in range(2, len(found) + 2))
        found.append(next(one for one in candidates if one not in found) if name in found else name)
    return found


def split_quoted(path: Path, lines: Iterable[str], layout: Layout) -> Iterator[Cells]:
    raw: list[str] = []  # the lines of the row at hand

    def remembered() -> Iterator[str]:
        for line in lines:
            raw.append(line)
            yield line

    number = layout.skip + 1
    try:
        for cells in csv.reader(remembered(), delimiter=layout.separator, strict=True, skipinitialspace=True):
            if layout.separator == "\t" and len(raw) > 1 and all(is_whole_row(line, layout) for line in raw):
                raise UserError(
                    f"{path}, line {number}: a quote opens here and closes {len(raw) - 1} line(s) on, though each of "
                    "those is a whole row. Put the cells that hold these two quotes in quotes, or remove them"
                )
            yield number, cells
            number += len(raw)
            raw.clear()
    except csv.Error as error:
        raise UserError(f"{path}, line {number}: unbalanced quotes, or too long a cell ({error})") from None


def is_whole_row(line: str, layout: Layout) -> bool:
    return len(layout.names) > 1 and line.count("\t") == len(layout.names) - 1


def uses_quotes(path: Path, encoding: str | None, layout: Layout, expected: bool) -> bool:
    """In GLUE's TSVs a quote is text; spreadsheets and QQP use it as CSV does. The whole file decides."""
    if layout.quotes_all_text:
        return True
    spans_lines = needs_quotes = False
    all_whole = all_quoted = all_commas = True
    record: list[str] = []  # lines, until their quotes pair off
    quotes = 0
    for _, line in islice(read_lines(path, encoding), layout.skip, None):
        if line.strip():
            all_whole = all_whole and line.count("\t") == len(layout.names) - 1
            all_quoted = all_quoted and '"' in line
        quotes += line.count('"')
        if quotes:
            record.append(line)
        if quotes and quotes % 2 == 0:
            text = "".join(record)
            if '"' in QUOTED_IN_TSV.sub("", text):
                return False
            cells = QUOTED_IN_TSV.findall(text)
            spans_lines = spans_lines or len(record) > 1
            needs_quotes = needs_quotes or any('"' in cell[1:-1] or "\t" in cell for cell in cells)
            all_commas = all_commas and all("," in cell for cell in cells)
            record = []
            quotes = 0
    if quotes:
        return False
    if spans_lines:  # a cell of several lines, unless each line is a whole row by itself
        return not all_whole
    return expected or needs_quotes or all_quoted or all_commas


# JSON.


def json_objects(path: Path, required: Columns, encoding: str | None) -> Iterator[Row]:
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


def items_of(value: object, where: str, required: Columns) -> list[Row]:
    """A list's, also if that is wrapped, as in {"data": [...]}; or else the value itself."""
    if isinstance(value, dict) and required[0][0] not in value and locate(list(value), required)[0] is None:
        lists = [one for one in value.values() if isinstance(one, list) and one and isinstance(one[0], dict)]
        value = lists[0] if len(lists) == 1 else value
    records: list[tuple[str, Any]] = [(where, value)]
    if isinstance(value, list):
        records = [(f"{where}, item {place}", item) for place, item in enumerate(value, 1)]
    for place, item in records:
        if not isinstance(item, dict):
            raise UserError(f"{place}: expected a JSON object with a {required[0][0]!r} key")
    return records


def parse_json(text: str, path: Path, first_line: int = 1) -> Any:
    try:
        return json.loads(text.rstrip(), strict=False)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise UserError(f"{path}, line {line}: invalid or cut-off JSON ({error.msg})") from None


# Parquet and Arrow.


def read_arrow(path: Path, required: Columns) -> Iterator[Row]:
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
            needed = set(locate(schema.names, required))
            rows = (name_classes(row, classes) for batch in batches for row in rows_of(batch, needed))
            yield from ((f"{path}, row {number}", row) for number, row in enumerate(rows, 1))
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise UserError(f"{path} cannot be read as {format_of(path)}: {first_line(error)}") from None


def rows_of(batch: Any, needed: Collection[int | None]) -> Iterator[Record]:
    """Python cannot hold all of Arrow's values, such as the year 10000. A column that is not `needed` is then text."""
    columns = []
    for number, column in enumerate(batch.columns):
        try:
            columns.append(column.to_pylist())
        except (ValueError, OverflowError, LookupError):
            if number in needed:
                raise
            columns.append([column[at : at + 1].to_string(skip_new_lines=True)[1:-1] for at in range(len(column))])
    names = distinct(batch.schema.names)
    return (dict(zip(names, cells, strict=True)) for cells in zip(*columns, strict=True))


def class_names(info: Record) -> dict[str, list[str]]:
    """The Hub stores classes as integers, or lists of them, with their names in the data set's `info`."""
    found = {}
    for column, feature in info.get("features", {}).items():
        match feature:
            case {"names": [*names]} | {"feature": {"names": [*names]}} | [{"names": [*names]}]:
                found[column] = names
    return found


def name_classes(row: Record, classes: Mapping[str, list[str]]) -> Record:
    for column, names in classes.items():
        if isinstance(row.get(column), list):
            row[column] = [names[item] if item in range(len(names)) else item for item in row[column]]
        elif row.get(column) in range(len(names)):
            row[column] = names[row[column]]
        elif row.get(column) == -1:
            row[column] = None
    return row
