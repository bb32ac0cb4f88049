"""A study's folders as one table, with a row for each score. Every file of the report is made from these rows."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from extras.finetuning.lr_search import read_search
from finetune import GLUE
from support import results, upgrade
from support.cli import flag, show_value
from support.files import Record, digest
from support.results import results_folder
from tools import probe
from tools.compare import evidence
from tools.compare.runs import Run, Terms

OWN_TASK = "task-"  # and its name: the folder of a named custom task, within a model's results
BASELINE = "other"  # in place of a size
METRIC_TITLES = {"matthews": "Matthews correlation", "spearman": "Spearman correlation"}


class Model(NamedTuple):
    """One way of pretraining, whatever its seed; or no pretraining; or a baseline."""

    name: str
    size: str
    start: str  # identifies its first weights. A model that we did not pretrain is its own start
    terms: Terms | None = None  # of its pretraining


class Scoring(NamedTuple):
    """What two scores must share to stand in one column."""

    task: str
    metric: str
    # The data, the code and the flags that were typed, by name. Defaults follow the model, and so belong to it.
    facts: frozenset[tuple[str, str]]
    split: str = "dev"  # or test

    @property
    def title(self) -> str:
        """As on an axis: test entity F1."""
        return f"{self.split} {METRIC_TITLES.get(self.metric, self.metric.replace('_', ' ').replace('f1', 'F1'))}"


Owner = tuple[Model, int | None, int | None]  # whose weights were scored: the first three fields of a Row


class Row(NamedTuple):
    model: Model
    pretraining_seed: int | None
    day: int | None  # None for the last weights
    scoring: Scoring
    seed: int | None  # of fine-tuning
    best: float  # on dev, which picked the weights
    last: float
    lr: float | None  # None for a probe
    swings: np.ndarray | None  # see evidence.py. None if the predictions are gone
    job: "StoredJob"
    test: float | None = None  # of those weights, if the task has a labelled test set

    @property
    def score(self) -> float:
        return self.best if self.test is None else self.test


class StoredJob(NamedTuple):
    """A model's fine-tunings on one task, or one of its probes."""

    task: str
    path: Path
    written: float
    stored: Record  # as in results.json
    search: Record | None = None  # that chose its learning rate


def read_rows(models: dict[Run, Model], others: Sequence[Path], notes: list[str]) -> Iterator[Row]:
    """Of finished runs, and of `others`, which are results folders. What is left out is added to `notes`."""
    found = [pair for run, model in models.items() for pair in jobs_of_run(run, model, notes)]
    for folder in others:
        for job in read_jobs(folder, None, notes):
            ending = ", no pretraining" if job.stored["model"]["from_scratch"] else ""
            model = Model(job.stored["checkpoint"] + ending, BASELINE, job.stored["model"]["hash"] + ending)
            found.append(((model, None, None), job))

    latest = {(owner, job.task): job for owner, job in sorted(found, key=lambda pair: pair[1].written)}
    searched = {job.task for job in latest.values() if job.search}
    for owner, job in found:
        if latest[owner, job.task] is job:
            model, seed, day = owner
            scoring = scoring_of(job, job.task in searched)
            lr = job.stored["settings"].get("lr")
            for one in job.stored["runs"]:
                swings = None if day else evidence.swings(job.stored, job.path, one["seed"], scoring.split)
                test = one["scores"][f"test_{scoring.metric}"] if scoring.split == "test" else None
                yield Row(model, seed, day, scoring, one["seed"], one["best"], one["last"], lr, swings, job, test)


def jobs_of_run(run: Run, model: Model, notes: list[str]) -> Iterator[tuple[Owner, StoredJob]]:
    """Those of each day's weights, and those of fresh weights in the same shape."""
    seed = run.settings["seed"]
    for day in range(1, run.settings["days"] + 1):
        weights = run.folder / f"day{day}.pt"
        own, fresh = results_folder(weights), results_folder(weights, from_scratch=True)
        model_hash = digest(weights) if weights.exists() and (own.exists() or fresh.exists()) else None
        for job in read_jobs(own, model_hash, notes):
            yield (model, seed, None if day == run.settings["days"] else day), job
        untrained = Model("no pretraining", model.size, run.fresh_start)
        for job in read_jobs(fresh, model_hash, notes):
            # A fine-tuning draws its fresh weights from its own seeds, and a probe from the run's.
            yield (untrained, seed if job.task in probe.PROBES else None, None), job


def scoring_of(job: StoredJob, is_searched: bool) -> Scoring:
    """A task is scored on its test set, if that has labels. GLUE keeps to dev, as the paper does."""
    stored = job.stored
    flags = upgrade.typed_flags(stored, is_searched)
    facts = {flag(name): show_value(value) for name, value in flags.items()} | stored["code"] | {"data": stored["data"]}
    is_tested = all(f"test_{stored['metric']}" in one.get("scores", ()) for one in stored["runs"])
    if is_tested and stored["task"] not in GLUE:
        facts["test set"] = stored["splits"]["test"]
    return Scoring(job.task, stored["metric"], frozenset(facts.items()), "test" if "test set" in facts else "dev")


# One results folder.


def holds_results(folder: Path) -> bool:
    return any(
        any(folder.glob(name)) for name in ["results.json", f"{OWN_TASK}*/results.json", probe.STORED.format("*")]
    )


def read_jobs(folder: Path, model_hash: str | None, notes: list[str]) -> list[StoredJob]:
    """The latest job of each task, for the model with that hash or else for the latest model."""
    found = [*fine_tunings(folder), *probes(folder)]
    for own in sorted(folder.glob(f"{OWN_TASK}*")):
        found += [job._replace(task=own.name.removeprefix(OWN_TASK)) for job in fine_tunings(own)]
    jobs: dict[str, StoredJob] = {}
    for job in sorted(found, key=lambda job: -job.written):
        model_hash = model_hash or job.stored["model"]["hash"]
        if job.stored["model"]["hash"] != model_hash:
            notes.append(f"{folder} has results of an earlier checkpoint by that name, which are left out.")
        elif jobs.setdefault(job.task, job) is not job:
            notes.append("Some models were scored more than once, with other settings or data. The latest are shown.")
    return list(jobs.values())


def fine_tunings(folder: Path) -> Iterator[StoredJob]:
    for stored in results.read_merged(folder) if (folder / "results.json").exists() else ():
        path = folder / stored["folder"]
        if stored["mean"] is not None:
            written = results.read_job(path)["used"] if path.exists() else 0
            yield StoredJob(stored["task"], path, written, stored, read_search(path.parent, stored["settings"]["lr"]))


def probes(folder: Path) -> Iterator[StoredJob]:
    """Each in the form of a fine-tuning that has one seed and no settings."""
    for path in folder.glob(probe.STORED.format("*")):
        stored = probe.read_stored(path) | {"metric": "accuracy", "settings": {}, "typed": {}}
        for name in probe.PROBES:
            runs = [{"seed": None, "best": stored[name], "last": stored[name]}]
            yield StoredJob(name, path, path.stat().st_mtime, stored | {"task": name, "runs": runs})
