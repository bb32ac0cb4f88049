"""From stored predictions to the replicates that intervals.py compares, and to the scores that need no model."""

import json
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from finetune import OWN_KINDS, TASKS
from tools.compare.intervals import GROUPS, replicate
from tools.compare.results import Jobs
from tools.compare.study import Row, scored_seeds
from tools.probe.treebank import PROBES

Job = dict[str, Any]


def replicates(row: Row, tasks: Sequence[str]) -> np.ndarray:
    """One for each pretraining seed, averaged over `tasks` and the fine-tuning seeds. With only one, those stand in."""
    by_pretraining = []
    for jobs in row.jobs:
        if seeds := scored_seeds(jobs, tasks):
            by_pretraining.append([np.mean([of_seed(jobs[task], seed) for task in tasks], axis=0) for seed in seeds])
    if len(by_pretraining) == 1:
        return np.array(by_pretraining[0])
    return np.array([np.mean(own, axis=0) for own in by_pretraining])


def of_seed(job: Job, seed: int | None) -> np.ndarray:
    (run,) = [run for run in job["runs"] if run["seed"] == seed]
    if "replicate" not in run:
        found = of_probe(job, "hits") if job["task"] in PROBES else of_predictions(job, dev_rows(job, seed))
        run["lacks predictions"] = found is None
        run["replicate"] = np.full(1 + GROUPS, run["best"]) if found is None else found - found[0] + run["best"]
    return run["replicate"]


def of_probe(job: Job, guesser: str) -> np.ndarray:
    """Sentences are the examples, since the words of one are not independent."""
    hits = np.array(job["stored"][guesser][job["task"]])
    words = np.array(job["stored"]["words"][job["task"]])
    return replicate(lambda kept: 100 * hits[kept].sum() / max(1, words[kept].sum()), len(words))


def dev_rows(job: Job, seed: int | None) -> list[dict[str, Any]]:
    """The labelled ones."""
    path = job["path"] / f"seed{seed}" / "dev.jsonl"
    rows = map(json.loads, path.read_bytes().splitlines()) if path.exists() else []
    return [row for row in rows if "score" in row or row["label"] is not None]


def of_predictions(job: Job, rows: Sequence[dict[str, Any]], constant: Any = None) -> np.ndarray | None:
    """Of the stored predictions, or of giving one `constant` answer."""
    if not rows:
        return None
    if "score" in rows[0]:  # the task's score is their mean
        scores = np.array([row["score"] for row in rows])
        return replicate(lambda kept: 100 * scores[kept].mean(), len(rows))
    task = TASKS[job["task"]]
    answers = [row["prediction"] if constant is None else constant for row in rows]
    labels = [row["label"] for row in rows]
    if isinstance(labels[0], str):
        numbers = {name: number for number, name in enumerate(task.classes or sorted({*answers, *labels}))}
        answers = [numbers[name] for name in answers]
        labels = [numbers[name] for name in labels]
    _, metrics = OWN_KINDS.get(job.get("kind", ""), (task.kind, task.metrics))
    ours, true = (
        np.fromiter(values, object) if isinstance(labels[0], list) else np.array(values) for values in (answers, labels)
    )
    return replicate(lambda kept: 100 * metrics[job["metric"]](ours[kept], true[kept]), len(rows))


def majority(all_jobs: Sequence[Jobs], tasks: Sequence[str]) -> np.ndarray | None:
    """The replicate of giving every example the one answer that scores best, if the tasks have such an answer."""
    found = []
    for task in tasks:
        job = next(jobs[task] for jobs in all_jobs if task in jobs)
        if "majority" not in job:
            job["majority"] = of_probe(job, "majority") if task in PROBES else best_constant(job)
        if job["majority"] is None:
            return None
        found.append(job["majority"])
    return np.mean(found, axis=0)


def floors(rows: Sequence[Row], tasks: Sequence[str]) -> dict[str, float]:
    """The scores that need no model, by their names."""
    all_jobs = [jobs for row in rows for jobs in row.jobs]
    found = {}
    if (constant := majority(all_jobs, tasks)) is not None:
        found["majority class"] = float(constant[0])
    if tasks[0] in PROBES:
        job = next(jobs[tasks[0]] for jobs in all_jobs if tasks[0] in jobs)
        found["each word's most frequent tag"] = float(of_probe(job, "frequent")[0])
    return found


def best_constant(job: Job) -> np.ndarray | None:
    rows = dev_rows(job, job["runs"][0]["seed"])
    if not rows or "score" in rows[0] or isinstance(rows[0]["label"], list):
        return None
    commonest = [label for label, _ in Counter(row["label"] for row in rows).most_common(2)]  # F1 may want the rarer
    found = [of_predictions(job, rows, label) for label in commonest]
    return max((one for one in found if one is not None), key=lambda one: one[0])
