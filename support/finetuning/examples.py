"""GLUE's tables, with an example in each row."""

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
from support.finetuning import labels, predictions
from support.finetuning.tasks import Job, Splits
from support.progress import counted
from support.seams.kind import Example
from support.text import SURROGATE

KEPT = 1_000_000  # characters of a cell, which is more than any row holds


@dataclass(frozen=True)
class GlueTable:
    """Each column goes by GLUE's name or by the Hub's. Test predictions are written for the leaderboard."""

    text: Sequence[str]
    text2: Sequence[str] = ()
    label: Sequence[str] = ("label",)
    header: Sequence[str] = ()  # of a TSV that has none
    quoted: bool = False  # whether its TSV uses quotes as CSV does
    submits_names: bool = False  # whether the leaderboard takes classes by name
    endings: Mapping[str, str] = field(default_factory=dict)  # of its files, by split

    repo: ClassVar[str | None] = "nyu-mll/glue"
    has_test: ClassVar[bool] = True

    @property
    def texts(self) -> list[Sequence[str]]:
        return [self.text, self.text2] if self.text2 else [self.text]

    def read(self, paths: dict[str, list[Path]], classes: Sequence[str], encoding: str | None) -> Splits:
        convert = labels.class_numbers(classes, by_number=True) if classes else labels.similarity
        splits: Splits = {}
        for split, files in paths.items():
            needs_labels = "train" in paths and not split.startswith("test")
            examples = (example for path in files for example in self.examples(path, encoding, needs_labels))
            splits[split] = [one._replace(id=str(place), label=convert(one)) for place, one in enumerate(examples)]
            if splits[split] and not any(example.text for example in splits[split]):
                raise UserError(f"{files[0]}: the column {self.text[0]!r} is empty in every row")
        return splits

    def examples(self, path: Path, encoding: str | None, needs_labels: bool) -> Iterator[Example]:
        """With each label as it is written, and each example's place in its file as its id."""
        columns = [*self.texts, self.label]
        required = len(self.texts) + needs_labels
        records = tables.read_records(path, columns[:required], encoding, self.header, self.quoted)
        for where, (*values, label) in counted(tables.picked(records, columns, required), f"reading {path.name}"):
            values = [tidy(as_text(value, where)) for value in values]
            if any(re.search(r"\n.*\t", text) for text in values):
                raise UserError(f"{where}: a spreadsheet has joined rows at a stray quote; use GLUE's own file")
            yield Example(where, values[0], values[1] if self.text2 else None, label)

    def write(self, folder: Path, job: Job, split: str, predicted: Sequence[Any], probabilities: Sequence[Any]) -> None:
        predictions.write_lines(folder / f"{split}.jsonl", job, split, predicted, probabilities)
        if split.startswith("test"):
            self.write_submission(folder, job, split, predicted)

    def write_submission(self, folder: Path, job: Job, split: str, predicted: Sequence[Any]) -> None:
        name = job.task.title + self.endings.get(split, "")
        if not job.classes:
            predicted = [f"{min(5, max(0, score)):.3f}" for score in predicted]
        elif self.submits_names:
            predicted = [job.classes[number] for number in predicted]
        lines = [f"{index}\t{prediction}\n" for index, prediction in enumerate(predicted)]
        write_text(folder / f"{name}.tsv", "index\tprediction\n" + "".join(lines))

    def joined(self, folder: Path, job: Job, split: str) -> Iterator[dict[str, Any]]:
        options = (self.texts, job.settings.encoding, self.header, self.quoted)
        records = (fields for path in job.paths[split] for _, fields in tables.read_records(path, *options) if fields)
        return predictions.joined(records, folder / f"{split}.jsonl", only_predicted=False)


def tidy(text: str) -> str:
    return unicodedata.normalize("NFC", text[:KEPT]).replace("\xa0", " ").strip()


def as_text(value: object, where: str) -> str:
    if isinstance(value, int | float):
        return str(value)
    if not isinstance(value, str):
        raise UserError(f"{where}: expected text, found {json.dumps(value, default=str)[:40]}")
    if SURROGATE.search(value):
        raise UserError(f"{where}: the text holds a lone surrogate (half a character)")
    return value
