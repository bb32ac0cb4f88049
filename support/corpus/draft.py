"""A corpus in the making. It records each part that is done, so that the same command goes on after it."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

from support import code
from support.cli import note
from support.corpus import store
from support.corpus.sentences import Encoded
from support.corpus.sources import Source
from support.corpus.tokenizer import Tokenizer
from support.files import digest, read_json, remove_drafts, write_json, write_text


class Draft:
    def __init__(self, folder: Path, sources: Sequence[Source], made_from: object) -> None:
        """What is in `folder` is kept only if it was `made_from` the same, by the same code."""
        self.folder = folder
        self.parts = parts_of(sources)
        self.is_download = any(source.shards for source in sources)
        stamps = [[source.name, source.stamp] for part in self.parts for source in part]
        self.key = digest(made_from, stamps, code.of("preparation"))
        self.path = folder / store.PROGRESS
        self.stored: dict[str, Any] = read_json(self.path) if self.path.exists() else {}
        remove_drafts(folder)
        if self.stored.get("key") == self.key:
            note(f"going on after part {self.stored['done']} of {len(self.parts)}")
        elif self.stored:
            note("starting afresh, as the unfinished preparation had other text, flags or code")
            self.path.unlink()
            self.stored = {}
        self.counts = self.stored.get("counts") or {"documents": 0, "sentences": 0, "tokens": 0, "words": 0}

    def tokenizer(self, choose: Callable[[], Tokenizer]) -> Tokenizer:
        """The one that the finished parts had."""
        path = self.folder / "tokenizer.json"
        if not self.stored:
            write_text(path, choose().definition())
        return Tokenizer(path.read_text("utf-8"))

    def parts_left(self, skipped: Counter[str]) -> Iterator[list[Source]]:
        """The caller appends each to the store, and adds to `counts` and to `skipped`."""
        skipped.clear()  # of what sampling met
        skipped.update(self.stored.get("skipped", {}))
        for name in store.ARRAYS:
            (self.folder / name).touch()
            os.truncate(self.folder / name, self.stored["bytes"][name] if self.stored else 0)
        for done in range(self.stored.get("done", 0) + 1, len(self.parts) + 1):
            yield self.parts[done - 1]
            sizes = {name: (self.folder / name).stat().st_size for name in store.ARRAYS}
            progress = {"key": self.key, "done": done, "bytes": sizes, "counts": self.counts, "skipped": skipped}
            if self.is_download:
                write_json(self.path, progress)


def parts_of(sources: Sequence[Source]) -> list[list[Source]]:
    """Each file of a Hub data set is a part. Local sources, which are quick to read again, are one together."""
    parts: list[list[Source]] = [[]]
    for source in sources:
        if source.shards:
            parts += [*([shard] for shard in source.shards()), []]
        else:
            parts[-1].append(source)
    return [part for part in parts if part]


def with_progress(batches: Iterable[Encoded], part: Sequence[Source]) -> Iterator[Encoded]:
    sizes = [source.size for source in part]
    characters = None if None in sizes else sum(filter(None, sizes))
    title = part[0].name if len(part) == 1 else "tokenizing"
    with tqdm(total=characters, desc=title, unit="B", unit_scale=True, leave=False, disable=None) as bar:
        for batch in batches:
            yield batch
            bar.update(batch.characters)
