"""Finding and reading GLUE, SQuAD and custom tasks: GLUE's TSV folders, the Hub's layouts and SQuAD's JSON."""

import json
import math
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from support import hub, tables
from support.cli import UserError, note
from support.tables import simplified
from support.text import SURROGATE, parse_json, read_pieces


class Example(NamedTuple):
    id: str
    text: str  # SQuAD: the question
    text2: str | None  # SQuAD: the context
    label: Any  # a class number, a score, SQuAD's answers as (start, text) pairs, or None if unlabelled


class Layout(NamedTuple):
    folder: str  # as GLUE names it
    texts: tables.Columns  # each under GLUE's name and the Hub's
    label: Sequence[str] = ("label",)


LAYOUTS = {
    "cola": Layout("CoLA", [["sentence"]]),
    "sst2": Layout("SST-2", [["sentence"]]),
    "mrpc": Layout("MRPC", [["#1 String", "sentence1"], ["#2 String", "sentence2"]], ["Quality", "label"]),
    "stsb": Layout("STS-B", [["sentence1"], ["sentence2"]], ["score", "label"]),
    "qqp": Layout("QQP", [["question1"], ["question2"]], ["is_duplicate", "label"]),
    "mnli": Layout("MNLI", [["sentence1", "premise"], ["sentence2", "hypothesis"]], ["gold_label", "label"]),
    "qnli": Layout("QNLI", [["question"], ["sentence"]]),
    "rte": Layout("RTE", [["sentence1"], ["sentence2"]]),
    "custom": Layout("custom", [["text"]]),
}
COLA_HEADER = ("source", "label", "mark", "sentence")
SPLIT = re.compile(
    r"(?P<split>train|test|dev|val|valid|validation)(?:[-_]matched|(?P<other>[-_]mismatched))?"
    r"(?:-v(?P<version>\d\.\d)|-\d+-of-(?P<shards>\d+)(?:-\w+)?)?"
)


# Finding files.


def download(task: str, advice: str = "Give a local copy with --data DIR") -> Path:
    """The task's folder of Parquet files, from the Hub or its cache."""
    repo, folder = ("rajpurkar/squad", "plain_text") if task == "squad" else ("nyu-mll/glue", task)

    def pick(names: Sequence[str]) -> list[str]:
        return [name for name in names if name.startswith(f"{folder}/") and name.endswith(".parquet")]

    return hub.fetch(repo, "dataset", pick, advice) / folder


def find_splits(task: str, data: str | None, only_task: bool = True) -> dict[str, list[Path]]:
    """The files of train, dev and test, and of MNLI's dev_mismatched and test_mismatched. A lone file is dev."""
    if data is None and task == "custom":
        raise UserError("--task custom needs --data DIR, holding train and dev files with text and label columns")
    root = download(task) if data is None else Path(data)
    if not root.exists():
        raise UserError(f"--data {root} does not exist")
    if root.is_file() and only_task:
        return {"dev": [root]}
    folder = subfolder(root, task) or subfolder(subfolder(root, "glue") or root, task)
    if folder is None and task != "custom":
        if not only_task or simplified(root.resolve().name) in LAYOUTS.keys() - {task, "custom"}:
            raise UserError(f"--data {root} has no folder for {task}")
    folder = folder or root
    return list_splits(subfolder(folder, "plain_text") or folder)


def subfolder(root: Path, name: str) -> Path | None:
    children = sorted(root.iterdir()) if root.is_dir() else []
    return next((path for path in children if path.is_dir() and simplified(path.name) == simplified(name)), None)


def list_splits(folder: Path) -> dict[str, list[Path]]:
    found: dict[str, list[tuple[Path, re.Match[str]]]] = {}
    for path in sorted(folder.iterdir()):
        is_table = tables.format_of(path) in {*tables.FORMATS, "txt", "xlsx"}
        stem = Path(path.name.lower().removesuffix(".gz")).stem if is_table else path.name.lower() * path.is_dir()
        if match := SPLIT.fullmatch(stem):
            split = match["split"] if match["split"] in ("train", "test") else "dev"
            found.setdefault(split + "_mismatched" * bool(match["other"]), []).append((path, match))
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


# Classification and regression.


def read_examples(task: str, files: Sequence[Path], encoding: str | None, need_labels: bool) -> list[Example]:
    """With each label as it is written, and each example's place in its file as its id."""
    layout = LAYOUTS[task]
    second = [["text2"]] if task == "custom" else []
    columns = [*layout.texts, layout.label] if need_labels else layout.texts
    optional = second if need_labels else [layout.label, *second]
    header = COLA_HEADER if task == "cola" else ()
    examples = []
    for path in files:
        rows = tables.read_table(
            path, columns, optional, encoding, default_header=header, quoted=task in ("qqp", "custom")
        )
        for where, values in rows:
            label = values.pop(len(layout.texts))
            if task == "custom" and values[1] is None:
                values.pop()
            first, *rest = texts = [tidy(as_text(value, where)) for value in values]
            if task != "custom" and any(re.search(r"\n.*\t", text) for text in texts):
                raise UserError(f"{where}: a spreadsheet has joined rows at a stray quote; use GLUE's own file")
            examples.append(Example(where, first, rest[0] if rest else None, label))
    if examples and not any(example.text for example in examples):
        raise UserError(f"{files[0]}: the column {layout.texts[0][0]!r} is empty in every row")
    return examples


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


def label_name(label: object) -> str:
    """As written, but for what spreadsheets and data frames do to labels: padding, and 1.0 or 1E+00 for 1."""
    name = "" if label is None or label != label else unicodedata.normalize("NFC", str(label)).strip()
    return re.sub(r"^(-?\d+)([.,]0+)?([Ee]\+0+)?$", r"\1", name.replace("\u2212", "-"))


def label_key(name: str) -> str:
    """Equal for labels that differ only in case, character width, spacing or a closing full stop."""
    name = re.sub(r"(?<=\w)\.$", "", unicodedata.normalize("NFKC", name).casefold())
    return re.sub(r"(?<=\w)[\s_-]+(?=\w)", "_", name)


def infer_classes(examples: Sequence[Example]) -> tuple[str, ...]:
    names: dict[str, str] = {}
    for example in examples:
        if isinstance(example.label, list | dict):
            raise UserError(f"{example.id}: a row has one label, not {example.label}")
        if name := label_name(example.label):
            names.setdefault(label_key(name), name)
    if len(names) < 2:
        raise UserError(f"the training file needs at least two different labels, and has {list(names.values())}")
    return tuple(names[key] for key in sorted(names))


def number_labels(examples: Sequence[Example], classes: Sequence[str], by_number: bool) -> list[Example]:
    """Labels become class numbers, or scores if there are no classes. `by_number` admits the Hub's integers."""
    known: dict[str, int | None] = {"": None, "-1": None, "-": None}
    if by_number:
        known |= {str(number): number for number in range(len(classes))}
    known |= {label_key(name): number for number, name in enumerate(classes)}

    def convert(example: Example) -> float | None:
        name = label_name(example.label)
        if label_key(name) in known:
            return known[label_key(name)]
        if classes:
            raise UserError(f"{example.id}: unknown label {name[:40]!r}; the classes are {', '.join(classes)[:200]}")
        try:
            score = float(name.replace(",", "."))
        except ValueError:
            score = math.nan
        if not 0 <= score <= 5:
            raise UserError(f"{example.id}: the score {name[:40]!r} is not a number from 0 to 5")
        return score

    return [example._replace(id=str(i), label=convert(example)) for i, example in enumerate(examples)]


# SQuAD.


def read_questions(files: Sequence[Path], encoding: str | None, for_training: bool) -> list[Example]:
    questions: dict[str, Example] = {}
    for path in files:
        try:
            for id, question, context, answers in squad_rows(path, encoding):
                where = f"{path}, question {id}"
                if answers is not None and not answers:
                    raise UserError(f"{where} has no answer, as in SQuAD 2.0; only SQuAD v1.1 is supported")
                if str(id) in questions:
                    raise UserError(f"{where}: another question has the same id")
                if answers and not all(is_at(as_text(context, where), *answer) for answer in answers):
                    # Accents may have been decomposed since the offsets were counted.
                    context = unicodedata.normalize("NFC", context)
                    answers = [(start, unicodedata.normalize("NFC", text)) for start, text in answers]
                questions[str(id)] = Example(str(id), tidy(as_text(question, where)), as_text(context, where), answers)
                for start, text in answers or ():
                    if not is_at(context, start, text):
                        fault = f"{where}: the answer {text[:40]!r} is not at answer_start {start}"
                        if for_training:
                            raise UserError(fault)
                        note(f"{fault}; it is scored by its text")
        except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
            raise UserError(f"{path} is not in SQuAD v1.1's format ({type(error).__name__}: {error})") from None
    return list(questions.values())


def is_at(context: str, start: int, text: str) -> bool:
    return start >= 0 and bool(text.strip()) and context.startswith(text, start)


def squad_rows(path: Path, encoding: str | None) -> Iterator[tuple[Any, Any, Any, Any]]:
    text = "".join(piece for _, piece in read_pieces(path, encoding, 2**20)) if tables.format_of(path) == "json" else ""
    if not re.search(r'"paragraphs"\s*:', text):  # the Hub's layout: a row a question
        rows = tables.read_table(path, [["id"], ["question"], ["context"]], [["answers"]], encoding)
        for _, (id, question, context, answers) in rows:
            yield id, question, context, answers and list(zip(answers["answer_start"], answers["text"], strict=True))
        return
    document = parse_json(text, path)
    if str(document.get("version")).lstrip("v").startswith("2"):
        raise UserError(f"{path} is SQuAD 2.0; only SQuAD v1.1 is supported")
    for paragraph in (paragraph for article in document["data"] for paragraph in article["paragraphs"]):
        for item in paragraph["qas"]:
            answers = item.get("answers")
            answers = answers and [(int(answer["answer_start"]), answer["text"]) for answer in answers]
            yield item["id"], item["question"], paragraph["context"], answers


# A whole task.


def read_splits(
    task: str, files: dict[str, list[Path]], classes: Sequence[str], encoding: str | None = None
) -> tuple[dict[str, list[Example]], tuple[str, ...]]:
    """Each split's examples, and the classes. A custom task's are inferred from train unless they are given."""
    if task == "squad":
        splits = {split: read_questions(paths, encoding, split == "train") for split, paths in files.items()}
    else:
        labelled = {split: "train" in files and not split.startswith("test") for split in files}
        splits = {split: read_examples(task, paths, encoding, labelled[split]) for split, paths in files.items()}
        if task == "custom":
            classes = classes or infer_classes(splits["train"])
            if len({any(e.text2 is not None for e in examples) for examples in splits.values() if examples}) > 1:
                raise UserError("some of the task's files have a text2 column and some do not")
        splits = {split: number_labels(rows, classes, by_number=task != "custom") for split, rows in splits.items()}
    if "train" in splits:
        if unlabelled := sum(example.label is None for example in splits["train"]):
            note(f"{task}: {unlabelled:,} training row(s) have no label and are left out")
        splits["train"] = [example for example in splits["train"] if example.label is not None]
    for split, examples in splits.items():
        if not examples or (split == "dev" and "train" in splits and all(e.label is None for e in examples)):
            raise UserError(
                f"{', '.join(map(str, files[split])) or split} has no {'labelled ' * (split != 'test')}rows"
            )
    return splits, tuple(classes)
