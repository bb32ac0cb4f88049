"""GLUE's and SQuAD's files: finding them, reading their examples, and writing a seed's predictions."""

import json
import math
import random
import re
import unicodedata
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from support import hub, sources, tables
from support.cli import UserError, counted, listed, note
from support.files import write_json, write_text
from support.tables import SURROGATE, simplified, unpacked_name

KEPT = 1_000_000  # characters of a cell, which is more than any sequence holds
MAX_CONTEXT = 1_000_000  # characters
SOLE_CONFIG = "plain_text"  # the folder of a Hub data set that holds one task
SPLIT = re.compile(
    r"(?P<split>train|test|dev|val|valid|validation)(?:[-_]matched|(?P<other>[-_]mismatched))?"
    r"(?:-v(?P<version>\d\.\d)|-\d+-of-(?P<shards>\d+)(?:-\w+)?)?"
)


class Example(NamedTuple):
    id: str
    text: str  # SQuAD: the question
    text2: str | None  # SQuAD: the context
    label: Any  # a class number, a score, SQuAD's (start, text) pairs, or None if unlabelled


Splits = dict[str, list[Example]]
Paths = dict[str, list[Path]]  # each split's files


# GLUE.


@dataclass(frozen=True)
class GlueTable:
    """Each column goes by GLUE's name or by the Hub's."""

    text: Sequence[str]
    text2: Sequence[str] = ()
    label: Sequence[str] = ("label",)
    header: Sequence[str] = ()  # of a TSV that has none
    quoted: bool = False  # whether its TSV uses quotes as CSV does

    @property
    def texts(self) -> list[Sequence[str]]:
        return [self.text, self.text2] if self.text2 else [self.text]

    def read(self, paths: Paths, classes: Sequence[str], encoding: str | None) -> Splits:
        hubs_numbers = {str(number): number for number in range(len(classes))}
        convert = class_numbers(classes, hubs_numbers) if classes else similarity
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
            values = [tidy(value, where) for value in values]
            if any(re.search(r"\n.*\t", text) for text in values):
                raise UserError(f"{where}: a spreadsheet has joined rows at a stray quote; use GLUE's own file")
            yield Example(where, values[0], values[1] if self.text2 else None, label)


def tidy(value: object, where: str) -> str:
    return unicodedata.normalize("NFC", as_text(value, where)[:KEPT]).replace("\xa0", " ").strip()


def as_text(value: object, where: str) -> str:
    if isinstance(value, int | float):
        return str(value)
    if not isinstance(value, str):
        raise UserError(f"{where}: expected text, found {json.dumps(value, default=str)[:40]}")
    if SURROGATE.search(value):
        raise UserError(f"{where}: the text holds a lone surrogate (half a character)")
    return value


def label_name(label: object) -> str:
    """As written, but for what spreadsheets and data frames do to labels: padding, and 1.0 or 1E+00 for 1.

    Exactly three zeros stay, since 1,000 and 1.000 may be a thousand.
    """
    name = "" if label is None or label != label else unicodedata.normalize("NFC", str(label)).strip()
    return re.sub(r"^(-?\d+)([.,](?!000$)0+)?([Ee]\+0+)?$", r"\1", name.replace("\u2212", "-"))


def label_key(name: str) -> str:
    """Equal for labels that differ only in case, character width, spacing or a closing full stop."""
    name = re.sub(r"(?<=\w)\.$", "", unicodedata.normalize("NFKC", name).casefold())
    return re.sub(r"(?<=\w)[\s_-]+(?=\w)", "_", name)


def class_numbers(
    classes: Sequence[str], aliases: Mapping[str, int | None], advice: str = ""
) -> Callable[[Example], int | None]:
    """From an example to the number of its class, or to None if it has no label."""
    known: dict[str, int | None] = {"": None, "-1": None, "-": None, **aliases}
    known |= {label_key(name): number for number, name in enumerate(classes)}

    def convert(example: Example) -> int | None:
        name = label_name(example.label)
        for key in (label_key(name), name.removesuffix(".000")):
            if key in known:
                return known[key]
        raise UserError(f"{example.id}: unknown label {name[:40]!r}; the classes are {listed(classes)}{advice}")

    return convert


def similarity(example: Example) -> float | None:
    """STS-B's label."""
    name = label_name(example.label)
    if name in ("", "-1", "-"):
        return None
    score = float(name.replace(",", ".")) if re.fullmatch(r"\d*[.,]?\d+([Ee][-+]?\d+)?", name) else math.nan
    if not 0 <= score <= 5:
        raise UserError(f"{example.id}: the score {name[:40]!r} is not a number from 0 to 5")
    return score


# SQuAD.


class SquadFiles:
    def read(self, paths: Paths, classes: Sequence[str], encoding: str | None) -> Splits:
        splits = {split: read_questions(files, encoding, split == "train") for split, files in paths.items()}
        if sources.lacks_spaces(" ".join(text for one in splits.get("dev", [])[:1000] for _, text in one.label or ())):
            note("these answers put no spaces between words, so their F1 is little more than exact match")
        return splits


def read_questions(files: Sequence[Path], encoding: str | None, for_training: bool) -> list[Example]:
    questions: dict[str, Example] = {}
    for path in files:
        misplaced = []
        try:
            for id, question, context, answers in squad_rows(path, encoding):
                where = f"{path}, question {id}"
                if answers is not None and not answers:
                    raise UserError(f"{where} has no answer, as in SQuAD 2.0; only SQuAD v1.1 is supported")
                if str(id) in questions:
                    raise UserError(f"{where}: another question has the same id")
                if len(as_text(context, where)) > MAX_CONTEXT:
                    raise UserError(f"{where}: a context may hold {MAX_CONTEXT:,} characters; split this one")
                questions[str(id)] = Example(str(id), tidy(question, where), context, answers)
                if answers and not all(is_at(context, *answer) for answer in answers):
                    misplaced.append(str(id))
            if misplaced:
                from extras.tables import find_answers

                find_answers(path, questions, misplaced, for_training)
        except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
            raise UserError(f"{path} is not in SQuAD v1.1's format ({type(error).__name__}: {error})") from None
    return list(questions.values())


def is_at(context: str, start: int, text: str) -> bool:
    return start >= 0 and bool(text.strip()) and context.startswith(text, start)


def squad_rows(path: Path, encoding: str | None) -> Iterator[tuple[Any, Any, Any, Any]]:
    text = tables.read_json_text(path, encoding) if tables.format_of(path) == "json" else ""
    if not re.search(r'"paragraphs"\s*:', text):  # the Hub's layout: a row a question
        columns = [["id"], ["question"], ["context"], ["answers"]]
        rows = tables.picked(tables.read_records(path, columns[:3], encoding), columns, required=3)
        for _, (id, question, context, answers) in rows:
            yield id, question, context, answers and list(zip(answers["answer_start"], answers["text"], strict=True))
        return
    document = tables.parse_json(text, path)
    if str(document.get("version")).lstrip("v").startswith("2"):
        raise UserError(f"{path} is SQuAD 2.0; only SQuAD v1.1 is supported")
    for paragraph in (paragraph for article in document["data"] for paragraph in article["paragraphs"]):
        for item in paragraph["qas"]:
            answers = item.get("answers")
            answers = answers and [(int(answer["answer_start"]), answer["text"]) for answer in answers]
            yield item["id"], item["question"], paragraph["context"], answers


# A seed's predictions.


def write_labels(
    path: Path, examples: Sequence[Example], classes: Sequence[str], predicted: Sequence[Any], chances: Sequence[Any]
) -> None:
    """A line for each example, with its place among the rows of its file."""

    def named(label: object) -> object:
        return classes[label] if classes and isinstance(label, int) else label

    lines = []
    for example, prediction, probability in zip(examples, predicted, chances, strict=True):
        line = {"index": int(example.id), "prediction": named(prediction), "label": named(example.label)}
        if probability is not None:
            line["probability"] = np.round(probability, 6).tolist()
        lines.append(json.dumps(line, ensure_ascii=False) + "\n")
    write_text(path, "".join(lines))


def write_answers(
    path: Path, examples: Sequence[Example], predicted: Sequence[str], metric: Callable[[Any, Any], float]
) -> None:
    """A line with each question's score; and beside that file, the answers as SQuAD's evaluator reads them."""
    answers = {example.id: answer for example, answer in zip(examples, predicted, strict=True)}
    write_json(path.with_suffix(".json"), answers)
    lines = []
    for example in examples:
        if example.label is not None:
            score = metric([answers[example.id]], [example.label])
            lines.append(json.dumps({"id": example.id, "score": score}) + "\n")
    write_text(path, "".join(lines))


# Finding a task's files: in GLUE's folders, beside SQuAD's JSON, in the Hub's layouts, or on the Hub.


def download(task: str, advice: str = "Give a local copy with --data DIR") -> Path:
    """The task's folder of Parquet files, from the Hub or its cache."""
    repo = "rajpurkar/squad" if task == "squad" else "nyu-mll/glue"
    root = hub.fetch(repo, "dataset", [f"{task}/*.parquet", f"{SOLE_CONFIG}/*.parquet"], advice)
    folder = subfolder(root, task) or subfolder(root, SOLE_CONFIG)
    if folder is None:  # the cache holds only other tasks
        raise hub.failure(repo, None, advice)
    return folder


def find_splits(task: str, data: str | None, glue: Collection[str], is_only: bool = True) -> Paths:
    """The files of train, dev and test, and of MNLI's dev_mismatched and test_mismatched. A lone file is dev.

    `glue` names GLUE's tasks, and `is_only` says whether the command has no other task.
    """
    root = download(task) if data is None else Path(data)
    if not root.exists():
        raise UserError(f"--data {root} does not exist")
    if root.is_file() and is_only:
        return {"dev": [root]}
    folder = subfolder(root, task) or subfolder(subfolder(root, "glue") or root, task)
    is_anothers = simplified(root.resolve().name) in set(glue) - {task}
    if data and not folder and (is_anothers or not is_only):
        raise UserError(f"--data {root} has no folder for {task}")
    folder = folder or root
    return list_splits(subfolder(folder, SOLE_CONFIG) or folder)


def wanted_splits(task: str, data: str | None, found: Paths, wanted: Sequence[str]) -> Paths:
    for split in wanted:
        if split not in found:
            raise UserError(f"--data {data} has no {split} file for {task}, such as {split}.tsv or .json")
    return {split: paths for split, paths in found.items() if split.removesuffix("_mismatched") in wanted}


def subfolder(root: Path, name: str) -> Path | None:
    children = sorted(root.iterdir()) if root.is_dir() else []
    return next((path for path in children if path.is_dir() and simplified(path.name) == simplified(name)), None)


def list_splits(folder: Path) -> Paths:
    found: dict[str, list[tuple[Path, re.Match[str]]]] = {}
    for path in sorted(folder.iterdir()):
        name = path.name.lower()
        if tables.format_of(path) in {*tables.FORMATS, "txt", "xlsx"}:
            name = unpacked_name(path).stem
        elif not path.is_dir():
            continue
        if match := SPLIT.fullmatch(name):
            split = match["split"] if match["split"] in ("train", "test") else "dev"
            found.setdefault(f"{split}_mismatched" if match["other"] else split, []).append((path, match))
    splits = {}
    for split, matches in found.items():
        if len(matches) > 1:  # SQuAD 2.0 beside 1.1, or the workbook beside its CSV
            matches = [(p, m) for p, m in matches if m["version"] != "2.0" and p.suffix != ".xlsx"] or matches
        paths = [path for path, _ in matches]
        if len(paths) != (expected := int(matches[0][1]["shards"] or 1)):
            raise UserError(f"{folder}: expected {expected} {split} file(s), found {', '.join(p.name for p in paths)}")
        if paths[0].is_dir():
            paths = sorted(path for path in paths[0].iterdir() if tables.format_of(path) in tables.FORMATS - {"json"})
        splits[split] = paths
    return splits


def check_labelled(task: str, splits: Splits, paths: Paths) -> None:
    """Unlabelled rows are taken out of train, and no split may be left with nothing to use."""
    if "train" in splits:
        if unlabelled := sum(example.label is None for example in splits["train"]):
            note(f"{task}: {unlabelled:,} training row(s) have no label and are left out")
        splits["train"] = [example for example in splits["train"] if example.label is not None]
    for split, examples in splits.items():
        needs_labels = split == "dev" and "train" in splits
        if not examples or (needs_labels and all(example.label is None for example in examples)):
            what = "rows" if split == "test" else "labelled rows"
            raise UserError(f"{', '.join(map(str, paths[split])) or split} has no {what}")


def sample(examples: list[Example], most: int | None) -> list[Example]:
    """The same for every seed and checkpoint. Unlabelled examples are the last to be taken."""
    if most is None or most >= len(examples):
        return examples
    order = random.Random(0).sample(range(len(examples)), len(examples))
    order.sort(key=lambda number: examples[number].label is None)
    return [examples[number] for number in sorted(order[:most])]
