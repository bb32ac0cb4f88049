"""Text sources (files, folders, Hub data sets, the built-in sample) as one stream of short passages."""

import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from support import hub, tables
from support.cli import UserError, note
from support.corpus import markup
from support.scripts import OTHER_ENDING, pattern
from support.text import BINARY_ADVICE, COMPRESSIONS, SURROGATE, is_binary, read_pieces

PASSAGE = 16_000  # characters; however long a document or a line is, it is handled this much at a time
BUILT_IN = ("wikibooks", "wikitext", "sample")
WIKITEXT_TITLE = re.compile(r" ?= [^=\n][^\n]* = ?\n?")
END_MATTER = {"see also", "references", "notes", "footnotes", "further reading", "external links", "bibliography"}
DATASET_METADATA = {"dataset_dict.json", "dataset_info.json", "dataset_infos.json", "state.json"}

Stream = Iterator[str | None]  # text, with None where a document ends


class Passage(NamedTuple):
    """A document is its passages joined with nothing between them."""

    text: str
    starts_document: bool
    first_row_only: bool = False


@dataclass(frozen=True)
class Source:
    name: str
    stream: Callable[[], Stream]
    size: int | None = None  # about its characters, where the file's size tells
    first_row_only: bool = False  # keep only as much of each document as fills one row, as for the paper's Wikipedia
    stamp: str = ""  # changes with a local file
    shards: Callable[[], list["Source"]] | None = None  # of a download: the same text, in parts

    def passages(self) -> Iterator[Passage]:
        buffer = ""
        starts = True
        for text in self.stream():
            for at in range(0, len(text or " "), PASSAGE):
                buffer += (text or "")[at : at + PASSAGE]
                while buffer and (text is None or len(buffer) > PASSAGE):
                    cut = cut_point(buffer) if len(buffer) > PASSAGE else len(buffer)
                    head, buffer = buffer[:cut], buffer[cut:]
                    if not head.strip():
                        buffer = buffer and head[-1] + buffer
                    elif starts or not self.first_row_only:
                        yield Passage(head, starts, self.first_row_only)
                        starts = False
            starts = starts or text is None


def cut_point(text: str) -> int:
    """Before a paragraph break if there is one, else after a sentence, else after a word; never before an accent."""
    start = text[:PASSAGE]
    if match := (
        re.match(r"(?s).*\S(?=[^\S\n]*\n\s*\n)", start)
        or re.match(r"(?s).*[.?!](?=\s)", start)
        or (not start.isascii() and pattern(f"(?s).*{OTHER_ENDING}").match(start))
        or re.match(r"(?s).*\S(?=\s)", start)
    ):
        return match.end()
    return next((at for at in range(PASSAGE, 2, -1) if unicodedata.category(text[at])[0] != "M"), PASSAGE)


@dataclass(frozen=True)
class Reader:
    """Opens sources by name, and counts the rows that it has to skip."""

    encoding: str | None = None
    text_column: str = "text"
    split_on: str | None = None
    skipped: Counter[str] = field(default_factory=Counter)

    def open(self, name: str, out: Path) -> list[Source]:
        """The sources that `name` stands for. `out`, the corpus being written, is never one of them."""
        path = Path(name)
        repo, _, config = name.partition(":")
        if name in BUILT_IN and path.exists() and path.resolve() != out.resolve():
            note(f"{name} means the built-in source. For your own {name}, write ./{name}")
        if name == "sample":
            return [Source(name, sample)]
        if name == "wikitext":
            return [self.from_hub("Salesforce/wikitext", "wikitext-103-raw-v1", split_on="title")]
        if name == "wikibooks":
            articles = self.from_hub("wikimedia/wikipedia", "20231101.en", first_row_only=True)
            return [articles, self.from_hub("lucadiliello/bookcorpusopen", None)]
        if path.is_dir():
            return self.from_files(self.text_files(path, out))
        if path.is_file() and not self.is_readable(path):
            raise UserError(f"{path} is not text, JSON Lines, CSV, Parquet or Arrow: {BINARY_ADVICE}")
        if path.is_file():
            return self.from_files([path])
        if hub.is_hub_id(repo) and not path.parent.exists():
            return [self.from_hub(repo, config or None)]
        raise UserError(f"{name} is not a file, a folder, a Hub id (namespace/name) or one of {', '.join(BUILT_IN)}")

    def text_files(self, folder: Path, out: Path) -> list[Path]:
        if (folder / "tokens.bin").exists():
            raise UserError(f"{folder} is a prepared corpus already: train on it with --data {folder}")
        files: dict[Path, Path] = {}
        passed_over = []
        for parent, folders, names in os.walk(folder, onerror=reraise, followlinks=True):
            passed_over += [f"{Path(parent, name)} (hidden)" for name in folders + names if name.startswith(".")]
            folders[:] = sorted(f for f in folders if f[0] != "." and Path(parent, f).resolve() != out.resolve())
            for path in sorted(Path(parent, name) for name in names if not name.startswith(".")):
                if path.is_file() and path.name not in DATASET_METADATA and self.is_readable(path):
                    files.setdefault(path.resolve(), path)
                else:
                    passed_over.append(f"{path} (not text)")
        if passed_over:
            more = ", ..." if len(passed_over) > 5 else ""
            note(f"skipped {len(passed_over)}: {', '.join(passed_over[:5])}{more}")
        return list(files.values())

    def is_readable(self, path: Path) -> bool:
        return tables.format_of(path) in ("parquet", "arrow") or not is_binary(path, self.encoding)

    def from_files(self, paths: Sequence[Path]) -> list[Source]:
        """With one note for each form that is in doubt."""
        sources = []
        by_form = defaultdict(list)
        for path in paths:
            form = markup.form_of(path, self.text_column, self.encoding)
            by_form[form].append(path)
            status = path.stat()
            size = None if path.suffix.lower() in (*COMPRESSIONS, ".parquet") else status.st_size
            stream = partial(self.read_file, path, form)
            sources.append(Source(str(path), stream, size, stamp=f"{status.st_size} {status.st_mtime_ns}"))
        doubts = markup.DOUBTS | {"page": "is HTML, so only the text that it shows is taken"}
        if self.text_column != "text":
            doubts["plain"] = f"has no column {self.text_column!r}, and is read as plain text"
        for form, (first, *others) in by_form.items():
            if form in doubts:
                note(f"{first}{f' (like {len(others):,} more)' if others else ''} {doubts[form]}")
        return sources

    def read_file(self, path: Path, form: str) -> Stream:
        column = [[self.text_column]]
        if form == "table":
            return self.read_rows(tables.read_table(path, column, 1, self.encoding), self.split_on)
        if form in ("json", "wiki json"):
            rows = tables.picked(tables.json_objects(path, column, self.encoding), column, 1)
            stream = self.read_rows(rows, self.split_on)
            return stream if form == "json" else (text and markup.unescaped(text) for text in stream)
        pieces = (line for _, line in read_pieces(path, self.encoding, PASSAGE))
        return split_documents(markup.page_text(pieces) if form == "page" else pieces, self.split_on)

    def from_hub(
        self, repo: str, config: str | None, split_on: str | None = None, first_row_only: bool = False
    ) -> Source:
        dataset = hub.DataSet(repo, config)
        split_on = split_on or self.split_on
        name = f"{repo}:{config}" if config else repo

        def stream(title: str, shard: int | None) -> Stream:
            rows = ((f"{title}, row {number}", row) for number, row in enumerate(dataset.rows(shard), 1))
            texts = self.read_rows(tables.picked(rows, [[self.text_column]], 1), split_on)
            return (text and article_prose(text) for text in texts) if first_row_only else texts

        def source(title: str, shard: int | None) -> Source:
            return Source(title, partial(stream, title, shard), None, first_row_only)

        def shards() -> list[Source]:
            if split_on == "title":  # a document may run on into the next file
                return [source(name, None)]
            return [source(f"{name}, file {shard + 1} of {dataset.shards}", shard) for shard in range(dataset.shards)]

        return replace(source(name, None), shards=shards)

    def read_rows(self, rows: Iterable[tables.Row], split_on: str | None) -> Stream:
        """A row is a document, unless `split_on` says that rows are lines, or are to be split further."""
        texts = (text for where, (value,) in rows if (text := self.row_text(where, value)) is not None)
        if split_on == "title":
            yield from split_documents((text.removesuffix("\n") + "\n" for text in texts), split_on)
            return
        for text in texts:
            yield from split_documents(text.splitlines(keepends=True), split_on) if split_on else (text, None)

    def row_text(self, where: str, value: object) -> str | None:
        if value is None:
            self.skipped["a null text"] += 1
        elif not isinstance(value, str):
            raise UserError(f"{where}: {self.text_column!r} holds {type(value).__name__}, not text; see --text-column")
        elif SURROGATE.search(value):
            self.skipped["a lone surrogate (half a character)"] += 1
        else:
            return value.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
        return None


def reraise(error: OSError) -> None:
    raise error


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
            piece = markup.unescaped(piece.removesuffix(held))
        if line and line.startswith("<doc ") and line.endswith(">"):  # wikiextractor
            in_block = True
            title = re.search(r'title="(.*)"', line)
            yield None
        elif in_block and line == "</doc>":
            in_block = False
            yield None
        elif title and line:  # a block's first line repeats its title
            if markup.unescaped(line) != markup.unescaped(title[1]):
                yield piece
            title = None
        else:
            if (line and WIKITEXT_TITLE.fullmatch(piece)) or (split_on == "blank-line" and line == ""):
                yield None
            yield piece
            if split_on == "line" and line_start:
                yield None
    yield None


def article_prose(article: str) -> str:
    """A Wikipedia article without its end matter and its headings, which are short lines that end no sentence."""
    kept = []
    for line in map(str.strip, article.splitlines()):
        if line.lower() in END_MATTER:
            break
        if len(line.split()) > 12 or re.search(r"[.?!:][\"')\]\u201d]*$", line):
            kept.append(line)
    return "\n\n".join(kept)


def sample() -> Stream:
    """About 100,000 tokens of English that come with Python: its language reference, a topic a document."""
    from pydoc_data.topics import topics

    for text in dict.fromkeys(topics.values()):
        yield re.sub(r"(?m)^[-+=*~| ]{4,}$", "", text)  # rules under headings and in tables
        yield None


def spread_sample(sources: Sequence[Source], characters: int, whole: bool) -> list[Passage]:
    """Up to `characters` of text, taken evenly from the `whole` of each local source, or else from their beginnings."""
    if not whole:
        sources = sources[:: 1 + len(sources) // 1000]
    kept: list[Passage] = []
    size = seen = 0
    stride = 1
    for source in sources:
        budget = None if whole and Path(source.name).exists() else 2 * characters / len(sources)
        read = 0
        for passage in source.passages():
            if seen % stride == 0:
                kept.append(passage)
                size += len(passage.text)
            if size > characters:
                kept = kept[::2]
                stride *= 2
                size = sum(len(passage.text) for passage in kept)
            seen += 1
            read += len(passage.text)
            if budget and read > budget:
                break
    return kept
