"""GLUE's and SQuAD's files as they are published: finding and checking them; and writing a seed's predictions."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from support import hub
from support.cli import BeyondThePaper
from support.examples import Example, Splits, sameness
from support.files import digest, write_json, write_text

MAX_CONTEXT = 1_000_000  # characters
SOLE_CONFIG = "plain_text"  # the folder of a Hub data set that holds one task
HUB_TEXTS = {"mnli": ["premise", "hypothesis"], "mrpc": ["sentence1", "sentence2"]}  # the others have GLUE's names


# Finding the files.


def download(task: str, advice: str = "Give a local copy with --data DIR") -> Path:
    """The task's folder of Parquet files, from the Hub or its cache."""
    repo, config = ("rajpurkar/squad", SOLE_CONFIG) if task == "squad" else ("nyu-mll/glue", task)
    folder = hub.fetch_data(repo, f"{config}/*.parquet", advice) / config
    if not folder.is_dir():  # the cache holds only other tasks
        raise hub.failure(repo, None, advice)
    return folder


def published_files(task: str, title: str, data: str | None) -> dict[str, Path]:
    """By split. `data` is the task's folder, or has that in it."""
    root = download(task) if data is None else Path(data)
    folders = [root / title, root / task, *([root] if data is None or root.name in (title, task) else [])]
    devs = {"dev": "dev_matched", "dev_mismatched": "dev_mismatched"} if task == "mnli" else {"dev": "dev"}
    stems = devs | {"train": "train"}
    for folder in folders:
        if task == "squad" and any(folder.glob("*[Tt][Ee][Ss][Tt]*")):  # SQuAD has no test set, so that is a user's
            break
        original = {split: f"{stem}-v1.1.json" if task == "squad" else f"{stem}.tsv" for split, stem in stems.items()}
        hubs = {split: f"{stem.replace('dev', 'validation')}-00000-of-00001.parquet" for split, stem in stems.items()}
        for names in (original, hubs):
            if all((folder / name).is_file() for name in names.values()):
                return {split: folder / name for split, name in names.items()}
    raise BeyondThePaper(f"{root} does not hold the files of {title} as they are published")


# The Hub's form of them.


def hub_rows(path: Path, task: str, columns: Sequence[str], classes: Sequence[str] = ()) -> list[list[Any]]:
    """The cells of those columns, which are named as in GLUE's own files. A label is its number among `classes`."""
    import pyarrow.parquet

    table = pyarrow.parquet.read_table(path)
    info = json.loads((table.schema.metadata or {}).get(b"huggingface", "{}")).get("info", {})
    if info.get("features", {}).get("label", {}).get("names", list(classes)) != list(classes):
        raise BeyondThePaper(f"{path} has other classes than {task}")
    names = columns if task == "squad" else [*HUB_TEXTS.get(task, columns[:-1]), "label"]
    return [list(row.values()) for row in table.select(names).to_pylist()]


def hub_answers(cell: dict[str, list[Any]]) -> list[tuple[int, str]]:
    return list(zip(cell["answer_start"], cell["text"], strict=True))


# Telling them from files that only have their names. extras/ reads those with more care.


def check_published(task: str, splits: Splits) -> None:
    is_published = is_published_squad if task == "squad" else is_published_glue
    for split, examples in splits.items():
        if not (any(example.text for example in examples) and is_published(examples)):
            raise BeyondThePaper(f"the {split} set of {task} is not as it was published")
    if task == "squad" and not set(map(sameness, splits["dev"])).isdisjoint(map(sameness, splits["train"])):
        raise BeyondThePaper("the dev set has questions of the training set, as SQuAD's has not")


def is_published_glue(examples: Sequence[Example]) -> bool:
    """A spreadsheet puts quotes around each text that has one, and may join rows at a stray quote."""
    texts = [text for example in examples for text in (example.text, example.text2 or "")]
    is_wrapped = [text[0] == text[-1] == '"' for text in texts if '"' in text]
    is_resaved = (is_wrapped and all(is_wrapped)) or any("\t" in text for text in texts)
    return not is_resaved and all(0 <= example.label <= 5 for example in examples)


def is_published_squad(examples: Sequence[Example]) -> bool:
    """Each question has an id of its own, and answers that stand where they are said to."""
    for id, _, context, answers in examples:
        if not (id and isinstance(id, str) and context and len(context) <= MAX_CONTEXT and answers):
            return False
        if not all(is_at(context, start, text) for start, text in answers):
            return False
    return len({example.id for example in examples}) == len(examples)


def is_at(context: str, start: int, text: str) -> bool:
    return start >= 0 and bool(text.strip()) and context.startswith(text, start)


# A seed's predictions.


def write_labels(
    path: Path,
    examples: Sequence[Example],
    classes: Sequence[str],
    predicted: Sequence[Any],
    probabilities: Sequence[Any],
) -> None:
    """A line for each example, with its place among the rows of its file."""

    def named(label: object) -> object:
        return classes[label] if classes and isinstance(label, int) else label

    lines = []
    for example, prediction, probability in zip(examples, predicted, probabilities, strict=True):
        line = {"index": int(example.id), "prediction": named(prediction), "label": named(example.label)}
        if example.text2 is not None:  # MNLI, for one, has several examples on each first text
            line["passage"] = digest(example.text)[:8]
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
            line = {"id": example.id, "score": score, "passage": digest(example.text2)[:8]}
            lines.append(json.dumps(line) + "\n")
    write_text(path, "".join(lines))
