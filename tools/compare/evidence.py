"""How far apart two arms are, with a 95% interval. Luck enters twice, and the two margins add in quadrature.

- In the seeds. That margin is Welch's, over each arm's replicates.
- In the choice of dev examples. Those are dealt into groups, and the difference between the arms is taken again with
  each group left out (the jackknife). Both arms lose the same examples, so what is hard for both cancels.

A replicate is an array: its score, and then its score without each of the groups.
"""

import json
import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from extras.own_task.kinds import METRICS
from finetune import TASKS
from tools.compare.study import Arm, Jobs, scored_seeds
from tools.probe import PROBES

GROUPS = 40
CONFIDENCE = 0.95
StoredJob = dict[str, Any]


class Lead(NamedTuple):
    points: float
    margin: float

    @property
    def is_clear(self) -> bool:
        return abs(self.points) > self.margin + 1e-9


def replicate(score_of: Callable[[np.ndarray], float], examples: int) -> np.ndarray:
    """`score_of` takes a mask of the examples that count."""
    group = np.random.default_rng(0).permutation(examples) % GROUPS
    masks = [group != number for number in range(-1, GROUPS)]
    return np.array([score_of(mask if mask.any() else masks[0]) for mask in masks])


def lead(one: np.ndarray, other: np.ndarray) -> Lead:
    """Of the mean of one arm's replicates over that of the other's."""
    differences = one.mean(0) - other.mean(0)
    dev_margin = student_t(GROUPS - 1) * math.sqrt((GROUPS - 1) * differences[1:].var())

    seed_margin = 0.0
    spreads = [(arm[:, 0].var(ddof=1) / len(arm), len(arm) - 1) for arm in (one, other) if len(arm) > 1]
    if (variance := sum(own for own, _ in spreads)) > 1e-18:
        freedom = variance**2 / sum(own**2 / degrees for own, degrees in spreads)
        seed_margin = student_t(freedom) * math.sqrt(variance)
    return Lead(float(differences[0]), math.hypot(dev_margin, seed_margin))


def student_t(freedom: float) -> float:
    """What |t| stays below with CONFIDENCE. If t = sqrt(freedom) tan(a), then a has the density cos^(freedom - 1)."""
    edges = np.linspace(0, math.pi / 2, 4001)
    mass = np.cos((edges[:-1] + edges[1:]) / 2) ** (freedom - 1)
    angle = np.interp(CONFIDENCE, mass.cumsum() / mass.sum(), edges[1:])
    return math.sqrt(freedom) * math.tan(angle)


# From stored predictions to replicates, and to the scores that need no model.


def replicates(arm: Arm, tasks: Sequence[str]) -> np.ndarray:
    """One for each pretraining seed, averaged over `tasks` and the fine-tuning seeds. With only one, those stand in.

    There are none, and so no lead, mark or verdict, where the study's arms were scored on different data.
    """
    by_pretraining = []
    for jobs in arm.jobs:
        if (seeds := scored_seeds(jobs, tasks)) and not any(jobs[task].get("has other data") for task in tasks):
            by_pretraining.append([np.mean([of_seed(jobs[task], seed) for task in tasks], axis=0) for seed in seeds])
    if len(by_pretraining) == 1:
        return np.array(by_pretraining[0])
    return np.array([np.mean(own, axis=0) for own in by_pretraining])


def of_seed(job: StoredJob, seed: int | None) -> np.ndarray:
    (run,) = [run for run in job["runs"] if run["seed"] == seed]
    if "replicate" not in run:
        found = of_probe(job, "hits") if job["task"] in PROBES else of_predictions(job, dev_rows(job, seed))
        run["lacks predictions"] = found is None
        run["replicate"] = np.full(1 + GROUPS, run["best"]) if found is None else found - found[0] + run["best"]
    return run["replicate"]


def of_probe(job: StoredJob, guesser: str) -> np.ndarray:
    """Sentences are the examples, since the words of one are not independent."""
    hits = np.array(job["stored"][guesser][job["task"]])
    words = np.array(job["stored"]["words"][job["task"]])
    return replicate(lambda kept: 100 * hits[kept].sum() / max(1, words[kept].sum()), len(words))


def dev_rows(job: StoredJob, seed: int | None) -> list[dict[str, Any]]:
    """The labelled ones."""
    path = job["path"] / f"seed{seed}" / "dev.jsonl"
    rows = map(json.loads, path.read_bytes().splitlines()) if path.exists() else []
    return [row for row in rows if "score" in row or row["label"] is not None]


def of_predictions(job: StoredJob, rows: Sequence[dict[str, Any]], constant: Any = None) -> np.ndarray | None:
    """Of the stored predictions, or of giving one `constant` answer."""
    if not rows:
        return None
    if "score" in rows[0]:  # the task's score is their mean
        scores = np.array([row["score"] for row in rows])
        return replicate(lambda kept: 100 * scores[kept].mean(), len(rows))
    task = TASKS.get(job["task"])
    answers = [row["prediction"] if constant is None else constant for row in rows]
    labels = [row["label"] for row in rows]
    if isinstance(labels[0], str):
        numbers = {name: number for number, name in enumerate(task.classes if task else sorted({*answers, *labels}))}
        answers = [numbers[name] for name in answers]
        labels = [numbers[name] for name in labels]
    metrics = task.metrics if task else METRICS[job.get("kind", "class")]
    (metric,) = [one for one in metrics if one.name == job["metric"]]
    ours, true = (
        np.fromiter(values, object) if isinstance(labels[0], list) else np.array(values) for values in (answers, labels)
    )
    return replicate(lambda kept: metric.scale * metric.function(ours[kept], true[kept]), len(rows))


def majority(all_jobs: Sequence[Jobs], tasks: Sequence[str]) -> np.ndarray | None:
    """The replicate of giving every example the one answer that scores best, if the tasks have such an answer."""
    found = []
    for task in tasks:
        job = next(jobs[task] for jobs in all_jobs if task in jobs)
        if "majority" not in job:
            job["majority"] = of_probe(job, "majority") if job["task"] in PROBES else best_constant(job)
        if job["majority"] is None:
            return None
        found.append(job["majority"])
    return np.mean(found, axis=0)


def floors(arms: Sequence[Arm], tasks: Sequence[str]) -> dict[str, float]:
    """The scores that need no model, by their names."""
    all_jobs = [jobs for arm in arms for jobs in arm.jobs]
    found = {}
    if (constant := majority(all_jobs, tasks)) is not None:
        found["majority class"] = float(constant[0])
    job = next(jobs[tasks[0]] for jobs in all_jobs if tasks[0] in jobs)
    if job["task"] in PROBES:
        found["each word's most frequent tag"] = float(of_probe(job, "frequent")[0])
    return found


def best_constant(job: StoredJob) -> np.ndarray | None:
    rows = dev_rows(job, job["runs"][0]["seed"])
    if not rows or "score" in rows[0] or isinstance(rows[0]["label"], list):
        return None
    commonest = [label for label, _ in Counter(row["label"] for row in rows).most_common(2)]  # F1 may want the rarer
    found = [of_predictions(job, rows, label) for label in commonest]
    return max((one for one in found if one is not None), key=lambda one: one[0])
