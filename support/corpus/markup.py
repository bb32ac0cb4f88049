"""Text that is wrapped in something: web pages, wikiextractor's output, and tables under the name of a text file."""

import contextlib
import csv
import html
import re
from collections.abc import Iterable, Iterator
from html.parser import HTMLParser
from itertools import islice
from pathlib import Path

from support import tables
from support.columns import locate
from support.separated import SEPARATORS
from support.text import read_pieces

PAGE_START = re.compile(r"(<\?xml[^>]*>\s*|<!--.*?-->\s*)*+<(!doctype\s+html|html|head|body)\b", re.I | re.DOTALL)
# HTML's elements that a browser does not show, and those that it shows as a block.
HIDDEN = {"script", "style", "template", "noscript", "title", "rp", "rt"}
BLOCKS = set(
    """address article aside blockquote caption dd details div dl dt fieldset figcaption figure footer form h1 h2 h3 h4
    h5 h6 header hr legend li main menu nav ol option p pre section summary table td th tr ul""".split()
)

# The forms that are read as plain text, but should perhaps not be.
DOUBTS = {
    "other table": "looks like a table, and is read as plain text: name its column of text with --text-column",
    "other json": "looks like JSON, and is read as plain text: save it as JSON Lines, and see --text-column",
    "xml": "looks like markup, and is read as plain text, tags and all",
}


def form_of(path: Path, column: str, encoding: str | None) -> str:
    """table, json, wiki json, page, plain, or one of the DOUBTS: by the file's name, or else by its first lines."""
    kind = tables.format_of(path)
    if kind in tables.FORMATS - tables.JSON_FORMATS:
        return "table"
    lines = [line for _, line in islice(read_pieces(path, encoding, 16_000), 20) if line.strip()]
    start = "".join(lines).lstrip()
    has_column = re.search(rf'"{re.escape(column)}"\s*:', start, re.I)
    if kind in tables.JSON_FORMATS or (has_column and re.match(r'(\[\s*\{\s*|\{ *)"[^"]*"\s*:', start)):
        return "wiki json" if '"revid":' in start[:100] else "json"
    if re.match(r'(\[\s*)?\{\s*"[^"]*"\s*:', start):
        return "other json"
    if kind in ("html", "htm", "xhtml") or PAGE_START.match(start):
        return "page"
    if start.startswith("<doc "):
        return "plain"
    if start.startswith("<?xml") or (start.startswith("<") and len(re.findall(r"</[\w:]+>", start)) > 2):
        return "xml"
    headers = list(possible_headers(lines))
    if any(column.isdecimal() or locate(header, [[column]]) != [None] for header in headers):
        return "table"
    return "other table" if headers else "plain"


def possible_headers(lines: list[str]) -> Iterator[list[str]]:
    """Lines near the top with as many cells as most of those below them. In prose, a space follows each comma."""
    for separator in SEPARATORS:
        with contextlib.suppress(csv.Error):
            rows = list(csv.reader(lines, delimiter=separator, quotechar=None if separator == "\t" else '"'))
            for place, cells in enumerate(rows[:4]):
                alike = [len(row) == len(cells) for row in rows[place + 1 :]]
                names = [cell for cell in cells if cell]
                is_prose = separator in ",;" and any(name.startswith(" ") for name in names)
                if len(names) > 1 and not is_prose and sum(alike) > len(alike) / 2:
                    yield [name.strip('" ') for name in names]


class Page(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.shown: list[str] = []
        self.hidden_by: str | None = None

    def handle_starttag(self, tag: str, attrs: object) -> None:
        if tag in HIDDEN and not self.hidden_by:
            self.hidden_by = tag
        self.handle_data("\n\n" if tag in BLOCKS else "\n" if tag == "br" else "")

    def handle_endtag(self, tag: str) -> None:
        if self.hidden_by == tag or (tag == "ruby" and self.hidden_by in ("rp", "rt")):
            self.hidden_by = None
        self.handle_data("\n\n" if tag in BLOCKS else "")

    def handle_data(self, data: str) -> None:
        if not self.hidden_by:
            self.shown.append(data)


def page_text(pieces: Iterable[str]) -> Iterator[str]:
    """What a browser would show, in lines."""
    page = Page()
    for piece in pieces:
        page.feed(piece)
        yield from "".join(page.shown).splitlines(keepends=True)
        page.shown.clear()
    page.close()
    yield "".join(page.shown)


def unescaped(text: str) -> str:
    """wikiextractor writes & and < as entities."""
    return re.sub(r"&#?\w+;", lambda entity: html.unescape(entity[0]), text)
