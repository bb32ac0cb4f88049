"""Scores from the training examples alone: --folds cross-validates, and --dev-from-train scores a slice of them."""

import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import finetune
from extras.own_task.splits import folds_of, hold_out
from finetune import Evaluation, Job, Outcome, with_features
from support.cli import UserError
from support.examples import sample
from support.files import make_folder
from support.runtime import Runtime

AT_THE_END = 10**9  # steps between dev scores


def resampled(jobs: Sequence[Job]) -> list[Job]:
    """The jobs as the flags make them."""
    asked = jobs[0].settings
    if asked.dev_from_train:
        if asked.eval_only or asked.folds or asked.predictions:
            raise UserError("--dev-from-train cannot go with --eval-only, --folds or --predictions")
        return [on_a_slice(job) for job in jobs]
    if len(jobs) > 1:
        raise UserError("--folds goes with --task custom alone")
    if len(jobs[0].rates) > 1:
        raise UserError("--folds reports on every row, which leaves none to choose among several --lr: give one")
    # Picking the best of several scores on a fold would flatter it, so it is scored once unless the user asks.
    return [replace(jobs[0], settings=replace(asked, eval_every=asked.eval_every or AT_THE_END))]


def on_a_slice(job: Job) -> Job:
    """A tenth of train stands in for dev, but no more examples than dev has. Questions on one context stay together."""
    train = job.examples["train"]
    _, held_out = hold_out([one._replace(text="", label=0) for one in train] if job.task.kind.head == "span" else train)
    ids = {example.id for example in held_out}
    if not ids:
        raise UserError(f"{job.task.name} has too few different texts to hold some out")
    dev = sample([example for example in train if example.id in ids], len(job.examples["dev"]))
    examples = {"dev": dev, "train": [example for example in train if example.id not in ids]}
    return replace(job, examples=examples)


def fold_jobs(job: Job) -> list[Job]:
    count = job.settings.folds
    assert count
    by_id = {example.id: example for examples in job.examples.values() for example in examples}
    fold_of = folds_of(list(by_id.values()), count)
    if any(len({fold_of[one.id] for one in examples}) < count for examples in job.examples.values()):
        raise UserError(f"there are too few different texts for {count} folds: lower --folds")
    jobs = []
    for fold in range(count):
        dev = [example for example in job.examples["dev"] if fold_of[example.id] == fold]
        train = [example for example in job.examples["train"] if fold_of[example.id] != fold]
        jobs.append(replace(job, settings=replace(job.settings, folds=None), examples={"dev": dev, "train": train}))
    return jobs


def guesses_by_fold(job: Job) -> list[list[Any]]:
    """A trivial predictor's. One that learns from train must not have seen the rows that it is scored on."""
    if job.task.kind.head != "token":
        return job.task.kind.guesses([], job.examples["dev"])
    guessed: dict[str, Any] = {}
    for fold in fold_jobs(job):
        (guesses,) = job.task.kind.guesses(fold.examples["train"], fold.examples["dev"])
        guessed |= {example.id: guess for example, guess in zip(fold.examples["dev"], guesses, strict=True)}
    return [[guessed[example.id] for example in job.examples["dev"]]]


def cross_validate(job: Job, seed: int, seed_folder: Path, runtime: Runtime) -> Outcome:
    """The job's dev set is all its rows. Each is predicted by the fold that held it out, and all are scored at once."""
    predicted: dict[str, Any] = {}
    folds = fold_jobs(job)
    folders = [seed_folder / f"fold{number + 1}" for number in range(len(folds))]
    for number, (own, folder) in enumerate(zip(folds, folders, strict=True), 1):
        print(f"{job.task.name}, seed {seed}: fold {number} of {len(folds)}")
        dev = own.examples["dev"]
        make_folder(folder)
        found = finetune.run_seed(with_features(own), seed, folder, runtime).splits["dev"]
        predicted |= {example.id: answer for example, *answer in zip(dev, *found[:2], strict=True)}
    for folder in folders:  # each has kept its weights, so that a stopped command goes on after it
        shutil.rmtree(folder)
    predictions, probabilities = map(list, zip(*(predicted[one.id] for one in job.examples["dev"]), strict=True))
    return Outcome(None, [], {"dev": Evaluation(predictions, probabilities, finetune.score(job, "dev", predictions))})
