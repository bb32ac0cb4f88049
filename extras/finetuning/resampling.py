"""Scores from the training examples alone: --folds cross-validates, and --dev-from-train scores a slice of them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from extras.finetuning.jobs import Job
from extras.finetuning.kinds import Tags
from extras.readers.own_task.splits import folds_of, hold_out
from finetune import Spans
from support.cli import UserError
from support.examples import sample
from support.trivial import Guesses

AT_THE_END = 10**9  # steps between dev scores


def resampled(jobs: Sequence[Job]) -> list[Job]:
    """The jobs as the flags make them."""
    settings = jobs[0].settings
    if settings.dev_from_train:
        if settings.eval_only or settings.folds or settings.predictions:
            raise UserError("--dev-from-train cannot go with --eval-only, --folds or --predictions")
        return [on_a_slice(job) for job in jobs]
    if len(jobs) > 1:
        raise UserError("--folds goes with --task custom alone")
    if len(jobs[0].lrs) > 1:
        raise UserError("--folds reports on every row, which leaves none to choose among several --lr: give one")
    # Picking the best of several scores on a fold would flatter it, so it is scored once unless the user asks.
    return [replace(jobs[0], settings=replace(settings, eval_every=settings.eval_every or AT_THE_END))]


def on_a_slice(job: Job) -> Job:
    """A tenth of train stands in for dev, but no more examples than dev has. Questions on one context stay together."""
    train = job.examples["train"]
    _, held_out = hold_out([one._replace(text="", label=0) for one in train] if isinstance(job.kind, Spans) else train)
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


def guesses_by_fold(job: Job, kind: Tags) -> Guesses:
    """A trivial tagger learns from train, so it must not have seen the rows that it is scored on."""
    guessed: dict[str, Any] = {}
    for fold in fold_jobs(job):
        name, (guesses,) = kind.guesses(fold.examples["train"], fold.examples["dev"])
        guessed |= {example.id: guess for example, guess in zip(fold.examples["dev"], guesses, strict=True)}
    return Guesses(name, [[guessed[example.id] for example in job.examples["dev"]]])
