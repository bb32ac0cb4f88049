"""Tables as people save them: CSV and TSV with any header, separator and use of quotes; JSON and JSON Lines."""

import contextlib
import csv
import io
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from extras.text import MAX_RECORD, read_lines, read_text
from support.benchmarks import Example, is_at
from support.cli import UserError, note
from support.tables import JSON_FORMATS, Columns, MissingColumn, Record, format_of, locate, parse_json, read_arrow

SEPARATORS = "\t,;|"
QUOTED = r'"(?:[^"]++|"")*+"'
QUOTED_IN_TSV = re.compile(rf"(?<![^\t\n]){QUOTED}(?![^\t\n])")
Cells = tuple[int, list[str]]  # of a row, after the number of its line


def read_records(
    path: Path, required: Columns, encoding: str | None, default_header: Sequence[str] = (), quoted: bool = False
) -> Iterator[Record]:
    """`default_header` names the columns of a file with no header, and `quoted` says that a TSV may well use quotes."""
    if format_of(path) in ("parquet", "arrow"):
        return read_arrow(path, required)
    if format_of(path) in JSON_FORMATS:
        return json_objects(path, required, encoding)
    return read_separated(path, required, encoding, default_header, quoted)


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


def table_tops(lines: Sequence[str]) -> Iterator[Layout]:
    """Lines near the top with as many cells as most of those below them. In prose, a space follows each comma."""
    for separator in SEPARATORS:
        with contextlib.suppress(csv.Error):
            rows = list(csv.reader(lines, delimiter=separator, quotechar=None if separator == "\t" else '"'))
            for place, cells in enumerate(rows[:4]):
                alike = [len(row) == len(cells) for row in rows[place + 1 :]]
                names = [cell for cell in cells if cell]
                is_prose = separator in ",;" and any(name.startswith(" ") for name in names)
                if len(names) > 1 and not is_prose and sum(alike) > len(alike) / 2:
                    yield Layout(place + 1, separator, [name.strip('" ') for name in names])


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
) -> Iterator[Record]:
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


def named_rows(path: Path, rows: Iterable[Cells], layout: Layout, required: Columns) -> Iterator[Record]:
    names = layout.names
    keys = distinct(names)
    needed = max(i for i in locate(names, required) if i is not None) + 1
    widths: dict[int, int] = {}  # each with the first line that has it
    for number, cells in rows:
        if not any(map(str.strip, cells)):
            if len(cells) >= len(names) or len(names) == 1:  # an empty row, and not just an empty line
                yield f"{path}, line {number}", {}
            continue
        if layout.skip and [cell.strip() for cell in cells[: len(names)]] == names:
            continue  # the header again, in files that were joined
        if len(cells) < needed or any(map(str.strip, cells[len(names) :])):
            raise wrong_width(path, number, len(cells), layout)
        widths.setdefault(len(cells), number)
        if len(widths) > 1 and max(widths) > len(names):  # empty cells at the end are harmless only if all rows agree
            raise wrong_width(path, widths[max(widths)], max(widths), layout)
        yield f"{path}, line {number}", dict(zip(keys, cells + [""] * len(keys), strict=False))


def wrong_width(path: Path, number: int, width: int, layout: Layout) -> UserError:
    advice = f". A text that holds {layout.separator!r} needs quotes" if width > len(layout.names) else ""
    return UserError(f"{path}, line {number}: {width} fields where the table has {len(layout.names)}{advice}")


def distinct(names: Iterable[str]) -> list[str]:
    """A name that is taken gets a number: a, a_2."""
    found: list[str] = []
    for name in names:
        candidates = (f"{name}_{number}" for number in range(2, len(found) + 2))
        found.append(next(one for one in candidates if one not in found) if name in found else name)
    return found


def split_quoted(path: Path, lines: Iterable[str], layout: Layout) -> Iterator[Cells]:
    """Where all text is in quotes, as R writes it, a bare NA is an empty cell."""
    raw: list[str] = []  # the lines of the row at hand

    def remembered() -> Iterator[str]:
        for line in lines:
            raw.append(line)
            yield line

    def reader(lines: Iterable[str]) -> Iterator[list[str]]:
        return csv.reader(lines, delimiter=layout.separator, strict=True, skipinitialspace=True)

    bare_na = rf"({QUOTED})|(?<![^{layout.separator}])NA(?![^{layout.separator}\n])"
    number = layout.skip + 1
    try:
        for cells in reader(remembered()):
            if layout.separator == "\t" and len(raw) > 1 and all(is_whole_row(line, layout) for line in raw):
                raise UserError(
                    f"{path}, line {number}: a quote opens here and closes {len(raw) - 1} line(s) on, though each of "
                    "those is a whole row. Put the cells that hold these two quotes in quotes, or remove them"
                )
            if layout.quotes_all_text and "NA" in cells:
                cells = next(reader([re.sub(bare_na, r"\1", "".join(raw))]))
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


def with_predictions(records: Iterable[dict[str, Any]], path: Path, only_predicted: bool) -> Iterator[dict[str, Any]]:
    """The input's `records` with what benchmarks.write_labels stored at `path`."""
    lines = {line["index"]: line for line in map(json.loads, path.read_bytes().splitlines())}
    added = ["prediction", "probability"] if any("probability" in line for line in lines.values()) else ["prediction"]
    for index, record in enumerate(records):
        if index in lines or not only_predicted:
            values = [lines.get(index, {}).get(name) for name in added]
            yield dict(zip(distinct([*record, *added]), [*record.values(), *values], strict=True))


def as_csv(rows: Iterable[Iterable[Any]], **dialect: Any) -> str:
    text = io.StringIO()
    writer = csv.writer(text, **dialect)
    for row in rows:
        writer.writerow(inert(cell) if isinstance(cell, str) else cell for cell in row)
    return text.getvalue()


def inert(cell: str) -> str:
    """With an apostrophe before what a spreadsheet would run as a formula. A negative number is none."""
    is_formula = cell.lstrip().startswith(("=", "+", "-", "@")) or cell.startswith(("\t", "\r"))
    return f"'{cell}" if is_formula and not re.fullmatch(r"[-+][\d.,]+([Ee][-+]?\d+)?", cell) else cell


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


def items_of(value: object, where: str, required: Columns) -> list[Record]:
    """A list's, also if that is wrapped, as in {"data": [...]}; or else the value itself."""
    if isinstance(value, dict) and required[0][0] not in value and locate(list(value), required)[0] is None:
        lists = [one for one in value.values() if isinstance(one, list) and one and isinstance(one[0], dict)]
        value = lists[0] if len(lists) == 1 else value
    records = [(where, value)]
    if isinstance(value, list):
        records = [(f"{where}, item {place}", item) for place, item in enumerate(value, 1)]
    for place, item in records:
        if not isinstance(item, dict):
            raise UserError(f"{place}: expected a JSON object with a {required[0][0]!r} key")
    return records


# SQuAD's answers, in a file that was edited after their offsets were counted.


def find_answers(path: Path, questions: dict[str, Example], misplaced: list[str], for_training: bool) -> None:
    """Mend the `misplaced` among the `questions`, in place. One whose answers are nowhere is not trained on."""
    moved: list[str] = []
    lost: list[str] = []
    for id in misplaced:
        context = unicodedata.normalize("NFC", questions[id].text2 or "")  # accents may have been decomposed since
        answers = [(start, unicodedata.normalize("NFC", text)) for start, text in questions[id].label]
        if not all(is_at(context, *answer) for answer in answers):
            found = [(at, text) for start, text in answers if (at := nearest(context, start, text)) is not None]
            (moved if found else lost).append(id)
            answers = found if for_training else answers
        questions[id] = questions[id]._replace(text2=context, label=answers)
        if not answers:
            del questions[id]
    if moved or lost:
        outcome = f"{len(moved):,} were found elsewhere in the context, and {len(lost):,} are left out"
        outcome = outcome if for_training else "they are scored by its text"
        which = f"{len(moved + lost):,} question(s), such as {(moved + lost)[0]}"
        note(f"{path}: {which}, have an answer that is not at its answer_start; {outcome}")


def nearest(context: str, start: int, text: str) -> int | None:
    """Where the answer stands, closest to where it was said to."""
    places = [match.start() for match in re.finditer(f"(?={re.escape(text)})", context)] if text.strip() else []
    return min(places, key=lambda place: abs(place - start), default=None)
