"""Writing CSV that a spreadsheet shows as it is."""

import csv
import io
import re
from collections.abc import Iterable
from typing import Any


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
