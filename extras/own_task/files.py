"""The files of a user's own task: which columns are which, their rows as examples, and the way back."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from extras import conll, predicting
from extras.own_task import kinds, labels
from extras.tables import read_records
from support.benchmarks import Example, GlueTable, as_text, tidy
from support.cli import UserError, counted
from support.jobs import Job
from support.tables import MissingColumn, Record, locate

# Usual names, for when no flag gives the columns.
FIRSTS = ("text", "sentence", "text1", "sentence1", "text_a", "sentence_a", "premise", "question1")
SECONDS = ("text2", "text_pair", "sentence2", "text_b", "sentence_b", "hypothesis", "question2")
LABELS = ("label", "labels")
COLUMN_ADVICE = "Name them with --text-column and --label-column, or number them from 1 if the file has no header"


@dataclass(frozen=True)
class OwnFiles:
    """Columns are given by the names that they may have."""

    texts: Sequence[Sequence[str]] = ()  # if they were asked for: one, or two for pairs
    label: Sequence[str] = ()
    kind: str = "class"
    encoding: str | None = None
    used: dict[Path, tuple[list[str], list[str | None]]] = field(default_factory=dict)  # all columns, and those read
    stamps: dict[Path, int] = field(default_factory=dict)  # when each file was last changed

    write = staticmethod(GlueTable.write)

    def is_conll(self, path: Path) -> bool:
        return self.kind == "tags" and conll.is_conll(path, self.encoding)

    def open(self, path: Path, needs_labels: bool) -> tuple[list[Sequence[str]], Iterator[Record]]:
        """The columns of the text, the label and the second text; and every row."""
        usual: tuple[Sequence[str], ...] = (FIRSTS, (*LABELS, "score") if self.kind == "score" else LABELS, SECONDS)
        if self.kind == "tags":
            usual = (conll.WORD_NAMES, conll.TAG_NAMES, ())
        records = None
        if self.is_conll(path):
            asked = [names[0] for names in (*self.texts, self.label) if names]
            file = conll.ConllFile.of(path, asked, self.encoding)
            usual = (*file.usual_columns(self.encoding), ())
            records = file.records(self.encoding)
        text, second = [*self.texts, ()][:2] if self.texts else (usual[0], usual[2])
        columns = [text, self.label or usual[1], second]
        return columns, records or read_records(path, self.required(columns, needs_labels), self.encoding, quoted=True)

    def required(self, columns: list[Sequence[str]], needs_labels: bool) -> list[Sequence[str]]:
        text, label, second = columns
        required = [text]
        if needs_labels:
            required.append(label)
        if len(self.texts) > 1:
            required.append(second)
        return required

    def examples(self, path: Path, needs_labels: bool) -> Iterator[Example | None]:
        """With each label as it is written, and each example's place in its file as its id. An empty row is None."""
        self.stamps[path] = path.stat().st_mtime_ns
        columns, records = self.open(path, needs_labels)
        required = self.required(columns, needs_labels)
        names: list[str] = []
        keys: list[str | None] = []
        try:
            for where, fields in counted(records, f"reading {path.name}"):
                if not isinstance(fields, dict):
                    raise UserError(f"{where}: expected a JSON object with a {columns[0][0]!r} key")
                if not fields:
                    yield None
                    continue
                if list(fields) != names:
                    names = list(fields)
                    if None in locate(names, required):
                        raise MissingColumn(where, names, required)
                    keys = [None if at is None else names[at] for at in locate(names, columns)]
                    self.used.setdefault(path, (names, keys))
                yield self.example(where, *(fields.get(key) for key in keys))
        except MissingColumn as error:
            raise UserError(f"{error}. {COLUMN_ADVICE}") from None

    def example(self, where: str, text: Any, label: Any, second: Any) -> Example:
        if self.kind != "tags":
            return Example(where, tidy(text, where), None if second is None else tidy(second, where), label)
        words = labels.as_list(text)
        if words is None:
            words = as_text(text, where).split()
        if not words:
            raise UserError(f"{where}: a sentence has no words")
        return Example(where, kinds.NEXT_WORD.join(" ".join(tidy(word, where).split()) for word in words), None, label)

    def predicted_rows(self, folder: Path, job: Job, split: str) -> Iterator[dict[str, Any]]:
        paths = job.paths.get(split) or job.paths["train"]
        for path in paths:
            if path.stat().st_mtime_ns != self.stamps[path]:
                raise UserError(f"{path} has changed since it was read: repeat the command for its predictions")
        needs_labels = "train" in job.paths and split != "test"
        records = (fields for path in paths for _, fields in self.open(path, needs_labels)[1])
        rows = predicting.joined(records, folder / f"{split}.jsonl", only_predicted=split not in job.paths)
        return by_word(rows) if self.is_conll(paths[0]) else rows


def by_word(sentences: Iterator[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    for number, sentence in enumerate(sentences, 1):
        for place in range(len(next(iter(sentence.values())))):
            yield {"sentence": number} | {name: values and values[place] for name, values in sentence.items()}
