"""From finetune.py's flags to a job: its settings settled, and its files read and checked."""

import dataclasses
import random
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from support.cli import UserError, flag, note
from support.corpus.tokenizer import Tokenizer
from support.finetuning import own_task
from support.finetuning.examples import GlueTable
from support.finetuning.labels import label_key
from support.finetuning.questions import SquadFiles
from support.finetuning.splits import check_labelled, find_splits
from support.finetuning.tasks import Job, Splits, Task
from support.seams.kind import Example
from support.weights.checkpoint import Checkpoint

FAST_LR_SHARE = 0.2  # of the learning rate of a pretraining with --recipe fast


def read_jobs(
    tasks: Sequence[Task], asked: Any, given: Collection[str], source: Checkpoint, glue: Collection[str]
) -> list[Job]:
    """`asked` is a finetune.Settings, of which the user set the fields `given`. Rows are left to `with_rows`."""
    if not any(task.kinds for task in tasks) and (stray := [key for key in own_task.FLAGS if key in given]):
        raise UserError(f"{flag(stray[0])} goes with --task custom")
    jobs = []
    for task in tasks:
        settings = settle(task, asked, given, source)
        if task.kinds:
            job = own_task.read_job(task, settings, source)
        else:
            if settings.eval_only:
                fitted_weights(source, task, task.classes or (), aloud=True)
            paths = wanted_splits(task, settings, find_splits(task, settings.data, glue, is_only=len(tasks) == 1))
            job = Job(task, settings, source, task.classes or (), read_splits(task, paths, settings.encoding), paths)
        for split, examples in job.examples.items():
            if split == "train":
                job.examples[split] = sample(examples, settings.max_train)
            elif split.startswith("dev"):
                job.examples[split] = sample(examples, settings.max_eval)
        jobs.append(job)
    return jobs


def settle(task: Task, asked: Any, given: Collection[str], source: Checkpoint) -> Any:
    """The user's flags, laid over the paper's values for the task or a rehearsal's."""
    defaults: dict[str, Any] = {
        "epochs": task.recipe.epochs,
        "batch_size": task.recipe.batch_size,
        "max_length": task.recipe.max_length,
        "pooling": source.head.pooling or "cls",
    }
    if source.settings.get("recipe") == "fast":  # its weights are large, and the paper's rate would hardly move them
        defaults |= {"pooling": "mean", "lr": max(asked.lr, FAST_LR_SHARE * source.settings["lr"])}
        if "repeated" in source.settings["objective"].split("+") and not asked.from_scratch:
            defaults["dropout"] = 0.0  # it has learnt to match equal tokens, which dropout makes unequal
    if source.rehearsal and not (asked.eval_only and task.kinds):  # a user's file is labelled whole
        train_rows, dev_rows = task.rehearsal_rows
        small = {"seeds": 1, "epochs": 2, "max_train": train_rows, "max_eval": dev_rows}
        defaults |= small | {"seeds": (1,)}
        if used := [f"{flag(key)} {value}" for key, value in small.items() if key not in given]:
            note(f"this is a rehearsal checkpoint, so {task.name} runs with {' '.join(used)}")
    if asked.eval_only:
        defaults["max_length"] = source.head.max_length or defaults["max_length"]
    settings = dataclasses.replace(asked, **{key: value for key, value in defaults.items() if key not in given})

    limit = source.config.max_length
    if settings.max_length > limit:
        note(f"rows are capped at the checkpoint's {limit} positions, not {settings.max_length}")
    seeds = (1,) if settings.eval_only else settings.seeds
    max_length = min(settings.max_length, limit)
    return dataclasses.replace(settings, seeds=seeds, max_length=max_length, epochs=float(settings.epochs))


def wanted_splits(task: Task, settings: Any, found: dict[str, list[Path]]) -> dict[str, list[Path]]:
    wanted = ["dev"]
    if not settings.eval_only:
        wanted.append("train")
    if settings.predict and task.files.has_test:
        wanted.append("test")
    for split in wanted:
        if split not in found:
            raise UserError(f"--data {settings.data} has no {split} file for {task.name}, such as {split}.tsv or .json")
    return {split: paths for split, paths in found.items() if split.removesuffix("_mismatched") in wanted}


def read_splits(task: Task, paths: dict[str, list[Path]], encoding: str | None = None) -> Splits:
    """Of GLUE or SQuAD."""
    assert isinstance(task.files, GlueTable | SquadFiles)
    splits = task.files.read(paths, task.classes or (), encoding)
    check_labelled(task, splits, paths)
    return splits


def sample(examples: list[Example], most: int | None) -> list[Example]:
    """The same for every seed and checkpoint. Unlabelled rows are the last to be taken."""
    if most is None or most >= len(examples):
        return examples
    order = random.Random(0).sample(range(len(examples)), len(examples))
    order.sort(key=lambda number: examples[number].label is None)
    return [examples[number] for number in sorted(order[:most])]


def with_rows(job: Job) -> Job:
    tokenizer = Tokenizer(job.source.tokenizer)
    length = job.settings.max_length
    rows = {}
    for split, examples in job.examples.items():
        rows[split] = job.task.kind.rows(examples, tokenizer, length, for_training=split == "train")
        if not rows[split]:
            raise UserError(f"no answer fits a row of {length} tokens: raise --max-length")
    return dataclasses.replace(job, rows=rows)


def fitted_weights(source: Checkpoint, task: Task, classes: Sequence[str], aloud: bool = False) -> dict[str, Tensor]:
    """A fine-tuned model's weights, with its outputs put in the order of `classes`."""
    if source.head.kind != task.kind.head or bool(source.head.multi_label) != task.kind.multi_label:
        raise UserError(f"--eval-only needs a model fine-tuned for {task.name}, and this one has no such head")
    labels = source.head.labels or ["score"]
    if labels == list(classes):
        return source.weights
    theirs = [label_key(name) for name in labels]
    ours = [label_key(name) for name in classes]
    if sorted(theirs) == sorted(ours):
        order = [theirs.index(name) for name in ours]
        return source.weights | {name: source.weights[name][order] for name in ("output.weight", "output.bias")}
    is_unnamed = all(name in (f"label_{number}", str(number)) for number, name in enumerate(theirs))
    if len(theirs) != (len(ours) or 1) or (ours and not is_unnamed):
        wanted = ", ".join(classes) or "a score"
        raise UserError(f"the model predicts {', '.join(labels)}, but {task.name} has {wanted}")
    if ours and aloud:
        note(f"the model does not name its classes, so they are taken to be {', '.join(classes)}, in that order")
    return source.weights
