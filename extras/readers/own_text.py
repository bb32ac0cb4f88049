"""A corpus from a user's files and folders, or from any data set on the Hub; and a user's stop words."""

import contextlib
import csv
import html
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, replace
from functools import partial
from html.parser import HTMLParser
from itertools import chain, islice
from pathlib import Path
from typing import Any

import data
from data import Corpus, Settings
from extras.huggingface import other_tokenizers
from extras.readers import tables
from extras.readers.tables import SEPARATORS, Layout, header_among, json_objects, read_rows
from extras.readers.text import BINARY_ADVICE, COMPRESSED, is_binary, read_lines, read_pieces
from support import hub, store
from support.cli import UserError, note
from support.sources import PASSAGE, Reader, Source, Stream
from support.tokenizer import VOCAB_SIZE, Tokenizer

END_OF_TEXT = "<|endoftext|>"  # GPT-2's mark between documents, which many corpora keep
WIKITEXT_TITLE = re.compile(r" ?= [^=\n][^\n]* = ?\n?")
DATASET_METADATA = {"dataset_dict.json", "dataset_info.json", "dataset_infos.json", "state.json"}
PAGE_START = re.compile(r"(<\?xml[^>]*>\s*|<!--.*?-->\s*)*+<(!doctype\s+html|html|head|body)\b", re.I | re.DOTALL)
# HTML's elements that a browser does not show, and those that it shows as a block.
HIDDEN = {"script", "style", "template", "noscript", "title", "rp", "rt"}
BLOCKS = set(
    """address article aside blockquote caption dd details div dl dt fieldset figcaption figure footer form h1 h2 h3 h4
    h5 h6 header hr legend li main menu nav ol option p pre section summary table td th tr ul""".split()
)

# For the forms that lose a part of their text, and those that are read as plain text but should perhaps not be.
NOTES = {
    "page": "is HTML, so only the text that it shows is taken",
    "fasta": "is FASTA, so each sequence is a document, and the header lines are left out",
    "other table": "looks like a table, and is read as plain text: name its column of text with --text-column",
    "other json": "looks like JSON, and is read as plain text: save it as JSON Lines, and see --text-column",
    "xml": "looks like markup, and is read as plain text, tags and all",
}


class OwnReader(Reader):
    built_in = ("wikibooks", "wikitext", "sample")

    def open(self, name: str, out: Path) -> list[Source]:
        markers = [END_OF_TEXT]
        if self.split_on and self.split_on.startswith("marker:"):
            markers.append(self.split_on.removeprefix("marker:"))
        return [replace(one, stream=partial(cut_at, markers, one.stream)) for one in super().open(name, out)]

    def sources(self, name: str, out: Path) -> list[Source]:
        """`out`, the corpus being written, is never one of them."""
        path = Path(name)
        repo, _, config = name.partition(":")
        if name in Reader.built_in:
            return super().sources(name, out)
        if name == "wikitext":
            return [replace(self, split_on="title").from_hub("Salesforce/wikitext", "wikitext-103-raw-v1")]
        if path.is_dir():
            return self.from_files(self.text_files(path, out))
        if path.is_file() and not self.is_readable(path):
            raise UserError(f"{path} is not text, JSON Lines, CSV, Parquet or Arrow: {BINARY_ADVICE}")
        if path.is_file():
            return self.from_files([path])
        if hub.is_hub_id(repo) and not path.parent.exists():
            return [self.from_hub(repo, config or None)]
        built_in = ", ".join(self.built_in)
        raise UserError(f"{name} is not a file, a folder, a Hub id (namespace/name) or one of {built_in}")

    def documents(self, texts: Iterable[str]) -> Stream:
        """A row is a document, unless `split_on` says that rows are lines, or are to be split further."""
        if self.split_on == "title":
            return split_documents((text.removesuffix("\n") + "\n" for text in texts), self.split_on)
        if self.split_on in ("blank-line", "line"):
            return (part for text in texts for part in split_documents(text.splitlines(keepends=True), self.split_on))
        return super().documents(texts)

    def cells(self, rows: Iterable[tables.Row]) -> Iterator[tuple[str, list[Any]]]:
        return tables.picked(rows, [[self.text_column]], 1)

    def text_files(self, folder: Path, out: Path) -> list[Path]:
        if (folder / "tokens.bin").exists():
            raise UserError(f"{folder} is a prepared corpus already: train on it with --data {folder}")
        files = []
        passed_over = []
        for parent, folders, names in os.walk(folder, onerror=reraise, followlinks=True):
            passed_over += [f"{Path(parent, name)} (hidden)" for name in folders + names if name.startswith(".")]
            folders[:] = sorted(f for f in folders if f[0] != "." and Path(parent, f).resolve() != out.resolve())
            for path in sorted(Path(parent, name) for name in names if not name.startswith(".")):
                if path.is_file() and path.name not in DATASET_METADATA and self.is_readable(path):
                    files.append(path)
                else:
                    passed_over.append(f"{path} (not text)")
        if passed_over:
            more = ", ..." if len(passed_over) > 5 else ""
            note(f"skipped {len(passed_over)}: {', '.join(passed_over[:5])}{more}")
        self.passed_over.extend(passed_over)
        return files

    def is_readable(self, path: Path) -> bool:
        return tables.format_of(path) in ("parquet", "arrow") or not is_binary(path, self.encoding)

    def from_files(self, paths: Sequence[Path]) -> list[Source]:
        """With one note for each form that is in doubt."""
        sources = []
        by_form = defaultdict(list)
        for path in paths:
            form = form_of(path, self.text_column, self.encoding)
            by_form[form].append(path)
            size = None if path.suffix.lower() in (*COMPRESSED, ".parquet") else path.stat().st_size
            sources.append(Source(str(path), partial(self.read_file, path, form), size))
        doubts = dict(NOTES)
        if self.text_column != "text":
            doubts["plain"] = f"has no column {self.text_column!r}, and is read as plain text"
        for form, (first, *others) in by_form.items():
            if form in doubts:
                note(f"{first}{f' (like {len(others):,} more)' if others else ''} {doubts[form]}")
        return sources

    def read_file(self, path: Path, form: str) -> Stream:
        if form in ("table", "json", "wiki json"):
            column = [[self.text_column]]
            records = (read_rows if form == "table" else json_objects)(path, column, self.encoding)
            stream = self.documents(self.texts(records))
            return (text and unescaped(text) for text in stream) if form == "wiki json" else stream
        pieces = (line for _, line in read_pieces(path, self.encoding, PASSAGE))
        if form == "fasta":
            return (None if piece.startswith(">") else piece.strip() for piece in chain(pieces, ">"))
        return split_documents(page_text(pieces) if form == "page" else pieces, self.split_on)


def reader_for(settings: Settings) -> OwnReader:
    return OwnReader(settings.encoding, settings.text_column, settings.split_on)


def write_corpus(settings: Settings, out: Path) -> None:
    """Behind data.py's door."""
    data.write_corpus(settings, out, reader_for(settings), choose_tokenizer)


def choose_tokenizer(settings: Settings, sources: Sequence[Source]) -> Tokenizer:
    if settings.tokenizer not in ("train-unigram", "train-uncased"):
        return data.choose_tokenizer(settings, sources, other_tokenizers.load)
    texts = data.sample_text(settings, sources, data.TOKENIZER_SAMPLE, whole=True)
    if settings.tokenizer == "train-unigram":
        return other_tokenizers.train_unigram(texts, settings.vocab_size or VOCAB_SIZE)
    all_texts = (unicodedata.normalize("NFC", passage.text) for source in sources for passage in source.passages())
    return other_tokenizers.train_uncased(texts, settings.vocab_size, all_texts)


def is_prepared_as(settings: Settings, corpus: Path) -> bool:
    """Whether these flags would make that corpus. Nothing is fetched, so a data set of the Hub counts by its name."""
    meta = Corpus(corpus).meta
    reader = reader_for(settings)
    local = [name for name in settings.sources if name not in reader.built_in and Path(name).exists()]
    origin = store.origin_of(asdict(settings), [source for name in local for source in reader.open(name, corpus)])
    return meta.get("origin", origin) == origin and list(map(Path, meta["sources"])) == list(
        map(Path, settings.sources)
    )


def reraise(error: OSError) -> None:
    raise error


def cut_at(markers: Sequence[str], stream: Callable[[], Stream]) -> Stream:
    """Each marker ends a document, and is dropped. It may stand across two pieces of text."""
    pattern = re.compile("|".join(map(re.escape, markers)))
    reach = max(map(len, markers)) - 1
    held = ""  # which may be the start of a marker
    for text in stream():
        *ended, last = pattern.split(held + (text or ""))
        for document in ended:
            yield from (document, None)
        cut = len(last) if text is None else max(0, len(last) - reach)
        yield last[:cut]
        held = last[cut:]
        if text is None:
            yield None


def split_documents(pieces: Iterable[str], split_on: str | None) -> Stream:
    """Find the documents in lines of text. A long line may come in several pieces."""
    line_start = True
    in_block = False
    title = None
    held = ""  # the start of an entity, at the end of a piece
    for piece in pieces:
        line = piece.strip() if line_start and len(piece) < 2000 else None
        line_start = piece.endswith("\n")
        if in_block:
            piece = held + piece
            held = "" if line_start else "".join(re.findall(r"&#?\w{0,8}\Z", piece[-10:]))
            piece = unescaped(piece.removesuffix(held))
        if line and line.startswith("<doc ") and line.endswith(">"):  # wikiextractor
            in_block = True
            title = re.search(r'title="(.*)"', line)
            yield None
        elif in_block and line == "</doc>":
            in_block = False
            yield None
        elif title and line:  # a block's first line repeats its title
            if unescaped(line) != unescaped(title[1]):
                yield piece
            title = None
        else:
            if (line and WIKITEXT_TITLE.fullmatch(piece)) or (split_on == "blank-line" and line == ""):
                yield None
            yield piece
            if split_on == "line" and line_start:
                yield None
    yield None


# Text that is wrapped in something: web pages, wikiextractor's output, and tables under the name of a text file.


def form_of(path: Path, column: str, encoding: str | None) -> str:
    """table, json, wiki json, plain, or one of the NOTES: by the file's name, or else by its first lines."""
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
    if re.match(r">.*\n[A-Za-z*-]{10}", start) and all(re.fullmatch(r"(>.*|[A-Za-z*-]+)\s*", line) for line in lines):
        return "fasta"
    if start.startswith("<doc "):
        return "plain"
    if start.startswith("<?xml") or (start.startswith("<") and len(re.findall(r"</[\w:]+>", start)) > 2):
        return "xml"
    tops = list(table_tops(lines))
    if tops and (column.isdecimal() or header_among(tops, [[column]])):
        return "table"
    return "other table" if tops else "plain"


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


def read_stop_words(name: str) -> frozenset[str]:
    """A file of words, or a language from NLTK's downloaded lists."""
    if Path(name).is_file():
        text = " ".join(line.partition("#")[0] for _, line in read_lines(Path(name)))
        words = re.findall(r'[^\s,;"]+', text)
    else:
        from nltk.corpus import stopwords

        try:
            words = stopwords.words(name.lower()) if name.isalpha() else []
        except (LookupError, OSError, ValueError):
            words = []
    if not words:
        advice = "python -m nltk.downloader stopwords fetches its lists"
        raise UserError(f"--stop-words {name} is neither a file of words nor a language that NLTK has here ({advice})")
    return frozenset(unicodedata.normalize("NFC", word).lower() for word in words)
