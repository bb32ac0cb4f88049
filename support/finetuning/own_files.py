"""The files of a user's own task: which columns are which, their rows as examples, and the way back."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from support import tables
from support.cli import UserError
from support.columns import MissingColumn, locate
from support.finetuning import conll, predictions
from support.finetuning.examples import as_text, tidy
from support.finetuning.labels import as_list
from support.finetuning.tasks import Job
from support.progress import counted
from support.seams.kind import NEXT_WORD, Example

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

    repo: ClassVar[str | None] = None
    has_test: ClassVar[bool] = True

    def is_conll(self, path: Path) -> bool:
        return self.kind == "tags" and conll.is_conll(path, self.encoding)

    def open(self, path: Path, needs_labels: bool) -> tuple[list[Sequence[str]], Iterator[tables.Record]]:
        """The columns of the text, the label and the second text; and every row."""
        usual: tuple[Sequence[str], ...] = (FIRSTS, (*LABELS, "score") if self.kind == "score" else LABELS, SECONDS)
        if self.kind == "tags":
            usual = (conll.WORD_NAMES, conll.TAG_NAMES, ())
        records = None
        if self.is_conll(path):
            asked = [names[0] for names in (*self.texts, self.label) if names]
            layout = conll.layout_of(path, asked, self.encoding)
            usual = (*conll.usual_columns(path, layout, self.encoding), ())
            records = conll.read_sentences(path, layout, self.encoding)
        text, second = [*self.texts, ()][:2] if self.texts else (usual[0], usual[2])
        label = self.label or usual[1]
        required = [text, label] if needs_labels else [text]
        if self.texts and second:
            required.append(second)
        return [text, label, second], records or tables.read_records(path, required, self.encoding, quoted=True)

    def examples(self, path: Path, needs_labels: bool) -> Iterator[Example | None]:
        """With each label as it is written, and each example's place in its file as its id. An empty row is None."""
        self.stamps[path] = path.stat().st_mtime_ns
        columns, records = self.open(path, needs_labels)
        required = [columns[0], *columns[1 : 1 + needs_labels], *self.texts[1:]]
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
            return Example(
                where, tidy(as_text(text, where)), None if second is None else tidy(as_text(second, where)), label
            )
        words = as_list(text)
        if words is None:
            words = as_text(text, where).split()
        if not words:
            raise UserError(f"{where}: a sentence has no words")
        return Example(
            where, NEXT_WORD.join(" ".join(tidy(as_text(word, where)).split()) for word in words), None, label
        )

    def write(self, folder: Path, job: Job, split: str, predicted: Sequence[Any], probabilities: Sequence[Any]) -> None:
        predictions.write_lines(folder / f"{split}.jsonl", job, split, predicted, probabilities)

    def joined(self, folder: Path, job: Job, split: str) -> Iterator[dict[str, Any]]:
        paths = job.paths.get(split) or job.paths["train"]
        for path in paths:
            if path.stat().st_mtime_ns != self.stamps[path]:
                raise UserError(f"{path} has changed since it was read: repeat the command for its predictions")
        needs_labels = "train" in job.paths and split != "test"
        records = (fields for path in paths for _, fields in self.open(path, needs_labels)[1])
        rows = predictions.joined(records, folder / f"{split}.jsonl", only_predicted=split not in job.paths)
        return by_word(rows) if self.is_conll(paths[0]) else rows


def by_word(sentences: Iterator[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    for number, sentence in enumerate(sentences, 1):
        for place in range(len(next(iter(sentence.values())))):
            yield {"sentence": number} | {name: values and values[place] for name, values in sentence.items()}
