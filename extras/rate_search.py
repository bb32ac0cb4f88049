"""--lr A B C: each rate is tried once, on a slice of train, and the best one serves all seeds.

A trial is an ordinary job under search/ in the results folder, so it is skipped, resumed and redone as any job is.
"""

import math
import statistics
from dataclasses import replace
from pathlib import Path

from tqdm import tqdm

import finetune
from extras.resampling import on_a_slice
from finetune import Job
from support import results
from support.cli import UserError, note
from support.optimizer import Diverged
from support.runtime import Runtime

SEED = 1  # whatever --seeds says, so that seeds that are added later get the same rate
FULL_RUNS = 2  # all trials together have at most the epochs of so many runs, which is under half of five seeds


def with_best_rate(job: Job, out: Path, runtime: Runtime) -> Job:
    rates = sorted(job.rates)
    epochs = job.settings.epochs * min(1, FULL_RUNS / len(rates))
    settings = replace(job.settings, epochs=epochs, seeds=(SEED,), save_best=False, predict=False, dev_from_train=True)
    sliced = finetune.with_features(on_a_slice(job))
    scores = {}
    for rate in tqdm(rates, f"{job.task.name}, choosing --lr", unit="rate", leave=False, disable=None):
        print(f"{job.task.name}: trying --lr {rate:g} on a slice of train")
        scores[rate] = trial_score(replace(sliced, settings=replace(settings, lr=rate)), out / "search", runtime)

    best = best_rate(scores, f"fine-tuning on {job.task.name}")
    tried = [
        f"{rate:g}: {score:.2f}" if math.isfinite(score) else f"{rate:g}: diverged" for rate, score in scores.items()
    ]
    print(f"{job.task.name}: chose --lr {best:g}, by the {job.task.metric.name} on the slice ({', '.join(tried)})")
    return replace(job, settings=replace(job.settings, lr=best))


def trial_score(trial: Job, out: Path, runtime: Runtime) -> float:
    try:
        folder = finetune.run_job(trial, out, runtime)
    except Diverged:
        return -math.inf
    (seed,) = results.finished_seeds(folder)
    return seed["best"]


def best_rate(scores: dict[float, float], what: str) -> float:
    """The highest score's, and of several the middle one. A rate that diverged has minus infinity."""
    if math.isinf(best := max(scores.values())):
        raise UserError(f"{what} diverged at every rate: try lower ones")
    chosen = statistics.median_low(rate for rate in scores if scores[rate] == best)
    if is_at_the_edge(chosen, scores):
        note(f"{what} is best at {chosen:g}, the edge of its grid, so a rate beyond it may be better")
    return chosen


def is_at_the_edge(chosen: float, scores: dict[float, float]) -> bool:
    return len(set(scores.values())) > 1 and chosen in (min(scores), max(scores))
