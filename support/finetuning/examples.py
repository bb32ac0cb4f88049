"""Tasks that are tables, with an example in each row: a user's own, and GLUE's."""

import json
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from support import tables
from support.cli import UserError
from support.files import write_text
from support.finetuning.labels import infer_classes, number_labels
from support.finetuning.tasks import Job, Splits
from support.seams.kind import Example
from support.text import SURROGATE


@dataclass(frozen=True)
class Table:
    """Each column is given by the names that it may have. A second text counts if the files have it."""

    text: Sequence[str]
    text2: Sequence[str] = ()
    label: Sequence[str] = ("label",)

    repo: ClassVar[str | None] = None
    has_test: ClassVar[bool] = True

    def read(
        self, paths: dict[str, list[Path]], classes: Sequence[str] | None, encoding: str | None
    ) -> tuple[Splits, Sequence[str]]:
        splits: Splits = {}
        for split, files in paths.items():
            needs_labels = "train" in paths and not split.startswith("test")
            splits[split] = [example for path in files for example in self.examples(path, encoding, needs_labels)]
            if splits[split] and not any(example.text for example in splits[split]):
                raise UserError(f"{files[0]}: the column {self.text[0]!r} is empty in every row")
        if classes is None:
            classes = infer_classes(splits["train"])
        if len({any(example.text2 is not None for example in rows) for rows in splits.values() if rows}) > 1:
            raise UserError(f"some of the task's files have a {self.text2[0]} column and some do not")
        return {
            split: number_labels(rows, classes, by_number=bool(self.repo)) for split, rows in splits.items()
        }, classes

    def examples(self, path: Path, encoding: str | None, needs_labels: bool) -> Iterator[Example]:
        """With each label as it is written, and each example's place in its file as its id."""
        columns = [self.text, self.label, self.text2]
        rows = tables.read_table(path, columns, 2 if needs_labels else 1, encoding, quoted=True)
        for where, (text, label, text2) in rows:
            second = None if text2 is None else tidy(as_text(text2, where))
            yield Example(where, tidy(as_text(text, where)), second, label)

    def write(self, folder: Path, job: Job, split: str, predictions: Sequence[Any]) -> None:
        def named(label: Any) -> Any:
            return job.classes[label] if job.classes and label is not None else label

        lines = []
        for example, prediction in zip(job.examples[split], predictions, strict=True):
            row = {"index": int(example.id), "prediction": named(prediction), "label": named(example.label)}
            lines.append(json.dumps(row, ensure_ascii=False) + "\n")
        write_text(folder / f"{split}.jsonl", "".join(lines))


@dataclass(frozen=True)
class GlueTable(Table):
    """Columns go by GLUE's name or by the Hub's. Test predictions are written for the leaderboard."""

    header: Sequence[str] = ()  # of a TSV that has none
    quoted: bool = False  # whether its TSV uses quotes as CSV does
    submits_names: bool = False  # whether the leaderboard takes classes by name
    endings: Mapping[str, str] = field(default_factory=dict)  # of its files, by split

    repo: ClassVar[str | None] = "nyu-mll/glue"

    def examples(self, path: Path, encoding: str | None, needs_labels: bool) -> Iterator[Example]:
        texts = [self.text, self.text2] if self.text2 else [self.text]
        required = len(texts) + needs_labels
        rows = tables.read_table(path, [*texts, self.label], required, encoding, self.header, self.quoted)
        for where, (*values, label) in rows:
            values = [tidy(as_text(value, where)) for value in values]
            if any(re.search(r"\n.*\t", text) for text in values):
                raise UserError(f"{where}: a spreadsheet has joined rows at a stray quote; use GLUE's own file")
            yield Example(where, values[0], values[1] if self.text2 else None, label)

    def write(self, folder: Path, job: Job, split: str, predictions: Sequence[Any]) -> None:
        if not split.startswith("test"):
            return super().write(folder, job, split, predictions)
        name = job.task.title + self.endings.get(split, "")
        if not job.classes:
            predictions = [f"{min(5, max(0, score)):.3f}" for score in predictions]
        elif self.submits_names:
            predictions = [job.classes[number] for number in predictions]
        lines = [f"{index}\t{prediction}\n" for index, prediction in enumerate(predictions)]
        write_text(folder / f"{name}.tsv", "index\tprediction\n" + "".join(lines))


def tidy(text: str) -> str:
    return unicodedata.normalize("NFC", text).replace("\xa0", " ").strip()


def as_text(value: object, where: str) -> str:
    if isinstance(value, int | float):
        return str(value)
    if not isinstance(value, str):
        raise UserError(f"{where}: expected text, found {json.dumps(value, default=str)[:40]}")
    if SURROGATE.search(value):
        raise UserError(f"{where}: the text holds a lone surrogate (half a character)")
    return value
