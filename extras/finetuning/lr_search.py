"""--lr A B C: each rate is tried once, on a slice of train, and the best one serves all seeds.

A trial is an ordinary job under search/ in the results folder, so it is skipped, resumed and redone as any job is.
"""

import math
import statistics
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

import finetune
from extras.finetuning import seeds
from extras.finetuning.jobs import Job
from extras.finetuning.resampling import on_a_slice
from support import files, results
from support.cli import UserError, note
from support.optimizer import Diverged
from support.runtime import Runtime

SEED = 1  # whatever --seeds says, so that seeds that are added later get the same rate
FULL_RUNS = 2  # all trials together have at most the epochs of so many runs, which is under half of five seeds
SEARCH = "search.json"  # the record of a search, beside the work that it decided


class Trial(NamedTuple):
    score: float
    steps: int


def with_best_lr(job: Job, out: Path, runtime: Runtime) -> Job:
    lrs = job.lrs
    epochs = job.settings.epochs * min(1, FULL_RUNS / len(lrs))
    settings = replace(job.settings, epochs=epochs, seeds=(SEED,), save_best=False, predict=False, dev_from_train=True)
    sliced = finetune.with_features(on_a_slice(job))
    trials = {}
    for lr in tqdm(lrs, f"{job.task.name}, choosing --lr", unit="rate", leave=False, disable=None):
        print(f"{job.task.name}: trying --lr {lr:g} on a slice of train")
        trials[lr] = run_trial(replace(sliced, settings=replace(settings, lr=lr)), out / "search", runtime)

    best = best_lr({lr: trial.score for lr, trial in trials.items()}, f"fine-tuning on {job.task.name}")
    tried = show_trials(write_search(out / job.task.name, trials, best))
    print(f"{job.task.name}: chose --lr {best:g}, by the {job.task.metrics[0]} on the slice ({tried})")
    return replace(job, settings=replace(job.settings, lr=best))


def run_trial(trial: Job, out: Path, runtime: Runtime) -> Trial:
    try:
        folder = seeds.run_job(trial, out, runtime)
    except Diverged:
        return Trial(-math.inf, 0)
    (seed,) = results.finished_seeds(folder)
    return Trial(seed["best"], seed["history"][-1][0])


def write_search(folder: Path, trials: dict[float, Trial], chosen: float) -> files.Record:
    tried = [[lr, trial.score if math.isfinite(trial.score) else None] for lr, trial in trials.items()]
    search = {"format": 1, "tried": tried, "chosen": chosen, "steps": sum(trial.steps for trial in trials.values())}
    files.make_folder(folder)
    files.write_json(folder / SEARCH, search)
    return search


def show_trials(search: files.Record) -> str:
    return ", ".join(f"{lr:g}: {'diverged' if score is None else f'{score:.4g}'}" for lr, score in search["tried"])


def read_search(folder: Path, lr: float) -> files.Record | None:
    """The record of the search that chose this rate, if one did."""
    search = files.read_json(folder / SEARCH, 1) if (folder / SEARCH).exists() else None
    return search if search and search["chosen"] == lr else None


def best_lr(scores: dict[float, float], what: str) -> float:
    """The highest score's, and of several the middle one. A rate that diverged has minus infinity."""
    if math.isinf(best := max(scores.values())):
        raise UserError(f"{what} diverged at every rate: try lower ones")
    chosen = statistics.median_low(lr for lr in scores if scores[lr] == best)
    if is_at_the_edge(chosen, scores):
        note(f"{what} is best at {chosen:g}, the edge of its grid, so a rate beyond it may be better")
    return chosen


def is_at_the_edge(chosen: float, scores: dict[float, float]) -> bool:
    return len(set(scores.values())) > 1 and chosen in (min(scores), max(scores))
