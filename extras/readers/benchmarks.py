"""GLUE and SQuAD in any layout, also as a spreadsheet saved them; and questions of one's own."""

import math
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from extras.readers import tables
from extras.readers.spelling import label_key, label_name
from extras.readers.splits import Paths, data_path, split_files, subfolder, to_evaluate
from extras.readers.text import read_text
from finetune import COLA_HEADER, GLUE, Task
from support import sources
from support.benchmarks import HUB_TEXTS, MAX_CONTEXT, SOLE_CONFIG, download, hub_answers, is_at
from support.cli import UserError, counted, listed, note
from support.examples import Example, Splits, as_text, tidy

NO_LABEL = {"", "-", "-1", "na", "n/a", "#n/a", "nan", "null"}  # in lower case. None of these is a class of GLUE's


# GLUE.


@dataclass(frozen=True)
class GlueFiles:
    task: Task

    @property
    def columns(self) -> tables.Columns:
        """The texts and the label. Each goes by GLUE's name, the Hub's, or SuperGLUE's."""
        *texts, label = self.task.columns
        others = HUB_TEXTS.get("mnli" if self.task.name == "rte" else self.task.name, texts)
        return [*zip(texts, others, strict=True), (label, "label")]

    def rows(self, path: Path, encoding: str | None, needs_labels: bool = False) -> Iterator[tables.Row]:
        header = COLA_HEADER if self.task.name == "cola" else ()
        required = self.columns if needs_labels else self.columns[:-1]
        return tables.read_rows(path, required, encoding, header, quoted=self.task.name == "qqp")

    def read(self, paths: Paths, encoding: str | None) -> Splits:
        classes = self.task.classes
        convert = class_numbers(classes) if classes else similarity
        splits: Splits = {}
        for split, files in paths.items():
            needs_labels = "train" in paths and not split.startswith("test")
            examples = [example for path in files for example in self.examples(path, encoding, needs_labels)]
            splits[split] = [one._replace(id=str(place), label=convert(one)) for place, one in enumerate(examples)]
            if splits[split] and not any(example.text for example in splits[split]):
                raise UserError(f"{files[0]}: the column {self.task.columns[0]!r} is empty in every row")
        return splits

    def examples(self, path: Path, encoding: str | None, needs_labels: bool) -> Iterator[Example]:
        """With each label as it is written, and each example's place in its file as its id."""
        required = len(self.columns) - (not needs_labels)
        rows = tables.picked(self.rows(path, encoding, needs_labels), self.columns, required)
        for where, (*values, label) in counted(rows, f"reading {path.name}"):
            values = [tidy(value, where) for value in values]
            if any(re.search(r"\n.*\t", text) for text in values):
                raise UserError(f"{where}: a spreadsheet has joined rows at a stray quote; use GLUE's own file")
            yield Example(where, values[0], values[1] if values[1:] else None, label)


def class_numbers(classes: Sequence[str]) -> Callable[[Example], int | None]:
    """From an example to the number of its class, which is written by name or by that number."""
    numbers: dict[str, int | None] = dict.fromkeys(NO_LABEL)
    for number, name in enumerate(classes):
        numbers[label_key(name)] = numbers[str(number)] = numbers[f"{number}.000"] = number

    def convert(example: Example) -> int | None:
        if (key := label_key(example.label)) not in numbers:
            raise UserError(f"{example.id}: unknown label {key[:40]!r}; the classes are {listed(classes)}")
        return numbers[key]

    return convert


def similarity(example: Example) -> float | None:
    """STS-B's label."""
    name = label_name(example.label)
    if name.casefold() in NO_LABEL:
        return None
    score = float(name.replace(",", ".")) if re.fullmatch(r"\d*[.,]?\d+([Ee][-+]?\d+)?", name) else math.nan
    if not 0 <= score <= 5:
        raise UserError(f"{example.id}: the score {name[:40]!r} is not a number from 0 to 5")
    return score


# SQuAD.


class SquadFiles:
    def read(self, paths: Paths, encoding: str | None) -> Splits:
        splits = {split: read_questions(files, encoding, split == "train") for split, files in paths.items()}
        if sources.lacks_spaces(" ".join(text for one in splits.get("dev", [])[:1000] for _, text in one.label or ())):
            note("these answers put no spaces between words, so their F1 is little more than exact match")
        return splits


def read_questions(files: Sequence[Path], encoding: str | None, for_training: bool) -> list[Example]:
    """A question with no id gets its place, from 0. One with no answers is unlabelled."""
    questions: dict[str, Example] = {}
    for path in files:
        try:
            for id, question, context, answers in squad_rows(path, encoding):
                id = str(len(questions) if id in (None, "") else id)
                where = f"{path}, question {id}"
                if id in questions:
                    raise UserError(f"{where}: another question has the same id")
                if len(as_text(context, where)) > MAX_CONTEXT:
                    raise UserError(f"{where}: a context may hold {MAX_CONTEXT:,} characters; split this one")
                question = tidy(question, where, compose=False)  # as its context, whose offsets must hold
                questions[id] = Example(id, question, context, answers_in(answers))
        except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
            cause = f"it lacks the key {error}" if isinstance(error, KeyError) else error
            raise UserError(f"{path} is not in SQuAD v1.1's format ({cause})") from None

    unanswered = [one.id for one in questions.values() if one.label == []]
    if unanswered and any(one.label for one in questions.values()):
        advice = "only SQuAD v1.1 is supported. For a question that is not labelled yet, leave out its key 'answers'"
        raise UserError(f"{files[0]}, question {unanswered[0]} has no answer, as in SQuAD 2.0; {advice}")
    examples = [one._replace(label=one.label or None) for one in questions.values()]
    return with_answers_found(examples, files[0], for_training)


def squad_rows(path: Path, encoding: str | None) -> Iterator[Sequence[Any]]:
    """Each question's id, text, context and answers."""
    text = read_text(path, encoding) if tables.format_of(path) == "json" else ""
    if not re.search(r'"paragraphs"\s*:', text):  # the Hub's layout: a row a question
        columns = [["question"], ["context"], ["id"], ["answers"]]
        rows = tables.picked(tables.read_rows(path, columns[:2], encoding), columns, required=2)
        for _, (question, context, id, answers) in rows:
            yield id, question, context, answers
        return
    document = tables.parse_json(text, path)
    if str(document.get("version")).lstrip("v").startswith("2"):
        raise UserError(f"{path} is SQuAD 2.0; only SQuAD v1.1 is supported")
    for paragraph in (paragraph for article in document["data"] for paragraph in article["paragraphs"]):
        for item in paragraph["qas"]:
            yield item.get("id"), item["question"], paragraph["context"], item.get("answers")


def answers_in(cell: Any) -> list[tuple[int, str]] | None:
    """From SQuAD's list of answers, or from the Hub's two lists."""
    if isinstance(cell, dict):
        return [(int(start), text) for start, text in hub_answers(cell)]
    return None if cell in (None, "") else [(int(answer["answer_start"]), answer["text"]) for answer in cell]


def with_answers_found(questions: Sequence[Example], path: Path, for_training: bool) -> list[Example]:
    """For a file that was edited after its offsets were counted. An answer that is nowhere is not trained on."""
    mended = []
    moved = []
    for question in questions:
        context, answers = question.text2 or "", question.label or []
        if not all(is_at(context, *answer) for answer in answers):  # accents may have been decomposed since
            context = unicodedata.normalize("NFC", context)
            question = question._replace(text=unicodedata.normalize("NFC", question.text))
            answers = [(start, unicodedata.normalize("NFC", text)) for start, text in answers]
        if not all(is_at(context, *answer) for answer in answers):
            moved.append(question.id)
            found = [(at, text) for start, text in answers if (at := nearest(context, start, text)) is not None]
            answers = found if for_training else answers
        mended.append(question._replace(text2=context, label=answers or None))
    if moved:
        which = f"{len(moved):,} question(s), such as {moved[0]}, have an answer that is not at its answer_start"
        outcome = "it is looked for in the context, and else is no label" if for_training else "its text is scored"
        note(f"{path}: {which}; {outcome}")
    return mended


def nearest(context: str, start: int, text: str) -> int | None:
    """Where the answer stands, closest to where it was said to."""
    places = [match.start() for match in re.finditer(f"(?={re.escape(text)})", context)] if text.strip() else []
    return min(places, key=lambda place: abs(place - start), default=None)


# Finding a task's files: in GLUE's folders, beside SQuAD's JSON, in the Hub's layouts, or on the Hub.


def find_splits(task: str, data: str | None, is_only: bool = True) -> Paths:
    """The files of train, dev and test, and of MNLI's dev_mismatched and test_mismatched. A lone file is dev.

    `is_only` says whether the command has no other task.
    """
    root = download(task) if data is None else data_path(data)
    if root.is_file() and is_only:
        return {"dev": [root]}
    folder = subfolder(root, task) or subfolder(subfolder(root, "glue") or root, task)
    is_anothers = tables.simplified(root.resolve().name) in set(GLUE) - {task}
    if data and not folder and (is_anothers or not is_only):
        raise UserError(f"--data {root} has no folder for {task}")
    folder = folder or root
    return split_files(subfolder(folder, SOLE_CONFIG) or folder)


def wanted_splits(task: str, data: str | None, found: Paths, eval_only: bool, predict: bool) -> Paths:
    """GLUE's test sets have no labels, so they are read only to be predicted. SQuAD has none: one is a user's own."""
    needed = ["dev"] if eval_only else ["dev", "train"]
    if task == "squad":
        found = to_evaluate(found) if eval_only else found
    elif predict:
        needed.append("test")
    for split in needed:
        if split not in found:
            raise UserError(f"--data {data} has no {split} file for {task}, such as {split}.tsv or .json")
    return {split: found[split] for split in found if task == "squad" or split.removesuffix("_mismatched") in needed}
