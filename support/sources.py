"""The paper's corpus from the Hub, and the built-in sample, as streams of short passages."""

import functools
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from support import hub
from support.cli import UserError, note
from support.examples import SURROGATE

PASSAGE = 16_000  # characters; however long a document or a line is, it is handled this much at a time
END_MATTER = {"see also", "references", "notes", "footnotes", "further reading", "external links", "bibliography"}
# Letters of the scripts that put no spaces between words: Chinese, Japanese, Thai, Khmer and others.
UNSPACED = r"[[\p{Line_Break=ID}\p{Line_Break=CJ}\p{Line_Break=SA}]&&\p{L}]"
# The end of a sentence by a sign that is not ASCII, with what closes after it. No space need follow.
OTHER_SIGNS = r"[\p{Sentence_Terminal}--[.?!]]\p{Sentence_Terminal}*+(?!(?<=\d\p{SB=ATerm})\d)"
CLOSING = r"""(?:[\p{Pe}\p{Pf}\p{Pi}"']++(?=\s)|[\p{Pe}\p{Pf}]*+)"""
OTHER_ENDING = rf"(?:{OTHER_SIGNS}|[?!]++(?={UNSPACED})){CLOSING}(?=\s*[^\s\p{{SB=SContinue}}])"

Stream = Iterator[str | None]  # text, with None where a document ends


class Passage(NamedTuple):
    """A document is its passages joined with nothing between them."""

    text: str
    starts_document: bool
    first_sequence_only: bool = False


@dataclass(frozen=True)
class Source:
    name: str
    stream: Callable[[], Stream]
    size: int | None = None  # about its characters, where the file's size tells
    first_sequence_only: bool = False  # keep only what fills one sequence of each document, as for Wikipedia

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
                    elif starts or not self.first_sequence_only:
                        yield Passage(head, starts, self.first_sequence_only)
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
    """Opens the built-in sources by name, and counts the rows that it has to skip. extras/ opens any other."""

    encoding: str | None = None
    text_column: str = "text"
    split_on: str | None = None
    skipped: Counter[str] = field(default_factory=Counter)
    passed_over: list[str] = field(default_factory=list)  # a folder's files, each with the reason
    opened: Counter[object] = field(default_factory=Counter)

    built_in: ClassVar[Sequence[str]] = ("wikibooks", "sample")

    def open(self, name: str, out: Path) -> list[Source]:
        """The sources that `name` stands for. `out` is the corpus being written."""
        if name in self.built_in and Path(name).exists() and Path(name).resolve() != out.resolve():
            note(f"{name} means the built-in source. For your own {name}, write ./{name}")
        return [source for source in self.sources(name, out) if self.is_new(source.name)]

    def is_new(self, name: str) -> bool:
        """A file counts once, by however many names and links it is reached."""
        status = Path(name).stat() if Path(name).is_file() else None
        key = (status.st_dev, status.st_ino) if status and status.st_ino else name
        self.opened[key] += 1
        return self.opened[key] == 1

    def sources(self, name: str, out: Path) -> list[Source]:
        if name == "sample":
            return [Source(name, sample)]
        articles = self.from_hub("wikimedia/wikipedia", "20231101.en", first_sequence_only=True)
        return [articles, self.from_hub("lucadiliello/bookcorpusopen", None)]

    def from_hub(self, repo: str, config: str | None, first_sequence_only: bool = False) -> Source:
        dataset = hub.DataSet(repo, config)
        name = f"{repo}:{config}" if config else repo

        def texts(rows: Iterable[dict[str, Any]]) -> Iterator[str]:
            return self.texts((f"{name}, row {number}", row) for number, row in enumerate(rows, 1))

        def stream() -> Stream:
            documents = self.documents(texts(dataset.rows()))
            return (text and article_prose(text) for text in documents) if first_sequence_only else documents

        list(texts(dataset.first_rows))  # a wrong --text-column shows before the download
        return Source(name, stream, first_sequence_only=first_sequence_only)

    def documents(self, texts: Iterable[str]) -> Stream:
        """Each row of a table is a document."""
        for text in texts:
            yield from (text, None)

    def cells(self, rows: Iterable[tuple[str, dict[str, Any]]]) -> Iterator[tuple[str, list[Any]]]:
        """Each row's place, and its cell of text."""
        return ((where, [row["text"]]) for where, row in rows)

    def texts(self, rows: Iterable[tuple[str, dict[str, Any]]]) -> Iterator[str]:
        for where, (value,) in self.cells(rows):
            if value is None:
                self.skipped["a null text"] += 1
            elif not isinstance(value, str):
                kind = type(value).__name__
                raise UserError(f"{where}: {self.text_column!r} holds {kind}, not text; see --text-column")
            elif SURROGATE.search(value):
                self.skipped["a lone surrogate (half a character)"] += 1
            else:
                yield value.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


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


@functools.cache
def pattern(text: str) -> Any:
    """A regular expression with Unicode's properties, which `re` lacks. Training never needs one."""
    import regex

    return regex.compile(text, regex.V1)


def lacks_spaces(text: str) -> bool:
    return not text.isascii() and len(pattern(UNSPACED).findall(text)) > sum(map(str.isalpha, text)) / 3
