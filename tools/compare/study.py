"""The table's rows in groups: an arm has one model's rows, and a comparison the arms that may be ranked together."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from extras.objectives import SYSTEMS
from extras.readers import own_task
from finetune import GLUE, TASKS
from model import Config
from objectives import OBJECTIVES
from support import identity
from support.cli import flag
from support.files import Record
from support.results import results_folder
from support.run_folder import read_config
from tools.compare import evidence
from tools.compare.rows import BASELINE, Model, Row, Scoring, holds_results, read_rows
from tools.compare.runs import Run, name_of, terms_of
from tools.probe import PROBES

Column = tuple[Scoring, ...]  # one task's, or those that it averages
Columns = dict[str, Column]  # by heading


def with_split(heading: str, column: Column) -> str:
    return f"{heading} ({column[0].split})"


def metric_of(column: Column) -> str:
    return column[0].title if len(column) == 1 else f"mean {column[0].split} score"


@dataclass(eq=False)
class Arm:
    model: Model
    name: str
    size: str
    runs: list[Run] = field(default_factory=list)  # one for each seed; none if we did not pretrain it
    rows: list[Row] = field(default_factory=list)
    terms: str = ""  # those in which the study's comparisons differ

    @property
    def label(self) -> str:
        return f"{self.name} ({self.terms})" if self.terms else self.name

    def by_seed(self, column: Column, day: int | None = None) -> list[list[Row]]:
        """The rows of each pretraining and fine-tuning seed that has all the column's tasks."""
        found = defaultdict(list)
        for row in self.rows:
            if row.scoring in column and row.day == day:
                found[row.pretraining_seed, row.seed].append(row)
        return [rows for rows in found.values() if len(rows) == len(column)]

    def scores(self, column: Column, day: int | None = None) -> list[float]:
        return [statistics.fmean(row.score for row in rows) for rows in self.by_seed(column, day)]

    def replicates(self, column: Column, day: int | None = None) -> np.ndarray:
        """One for each pretraining seed, with its fine-tuning seeds averaged. If there is only one, those stand in."""
        found = defaultdict(list)
        for rows in self.by_seed(column, day):
            by_task = [evidence.replicate(row.score, row.swings) for row in rows]
            found[rows[0].pretraining_seed].append(np.mean(by_task, 0))
        groups = list(found.values())
        return np.array(groups[0] if len(groups) == 1 else [np.mean(group, 0) for group in groups])

    def mean(self, cost: str) -> float:
        """Of its runs' `step`, `tokens` or `seconds`."""
        return statistics.fmean(run.log[-1][cost] for run in self.runs)


class Comparison(NamedTuple):
    """The arms of equal terms, the same encoders with no pretraining, and the baselines."""

    title: str  # empty if the study has no other
    arms: list[Arm]

    def ranked(self, column: Column) -> dict[Arm, np.ndarray]:
        """The arms that have a score, with their replicates, the highest first."""
        scored = [(arm, own) for arm in self.arms if len(own := arm.replicates(column))]
        return dict(sorted(scored, key=lambda pair: -pair[1][:, 0].mean()))

    def lead(self, arm: Arm, other: Arm, column: Column) -> evidence.Lead | None:
        """None unless both have a score."""
        ranked = self.ranked(column)
        return evidence.lead(ranked[arm], ranked[other], ranked.values()) if ranked.keys() >= {arm, other} else None

    def floors(self, column: Column) -> dict[str, float]:
        """The scores that need no model. The first is the one to beat."""
        jobs = {row.scoring: row.job for arm in self.arms for row in arm.rows if row.scoring in column}
        by_task = [evidence.floors(job.stored, job.path, scoring.split) for scoring, job in jobs.items()]
        if len(by_task) < len(column) or not all(by_task):
            return {}
        mean = statistics.fmean(next(iter(floors.values())) for floors in by_task)
        return by_task[0] if len(column) == 1 else {"the mean over the tasks": mean}


class Study(NamedTuple):
    arms: list[Arm]
    comparisons: list[Comparison]  # from the smallest budget
    columns: Columns
    notes: list[str]  # on what is left out, or kept apart

    @property
    def headlines(self) -> Columns:
        """The columns that no other one averages."""
        averaged = {scoring for column in self.columns.values() if len(column) > 1 for scoring in column}
        return {name: column for name, column in self.columns.items() if len(column) > 1 or column[0] not in averaged}

    @property
    def leading(self) -> Columns:
        """The headlines of fine-tuning, or else those of the probes."""
        tuned = {name: column for name, column in self.headlines.items() if column[0].task not in PROBES}
        return tuned or self.headlines


def read(folders: Sequence[Path], objectives: Sequence[str] = ()) -> Study:
    notes: list[str] = []
    folders = list({folder.resolve(): folder for folder in folders}.values())
    runs = [Run(folder, objectives) for folder in folders if read_config(folder)]
    runs = sorted((run for run in runs if counts(run, notes)), key=place_in_table)
    models = {run: Model(name_of(run, runs), run.settings["size"], run.start, terms_of(run, runs)) for run in runs}
    rows = list(read_rows(models, [folder for folder in folders if not read_config(folder)], notes))

    arms = {model: Arm(model, model.name, model.size) for model in [*models.values(), *(row.model for row in rows)]}
    for row in rows:
        arms[row.model].rows.append(row)
    for run, model in models.items():
        if any(twin.settings["seed"] == run.settings["seed"] for twin in arms[model].runs):
            notes.append(f"{run.folder} has the settings and the seed of another run, so the two count as one.")
        else:
            arms[model].runs.append(run)
    sizes = [model.size for model in arms]
    listed = sorted(arms.values(), key=lambda arm: sizes.index(arm.size))
    name_the_untrained(listed)
    return Study(listed, comparisons_of(listed), columns_of(rows, notes), notes)


def counts(run: Run, notes: list[str]) -> bool:
    """A run whose weights have been deleted counts by its results."""
    is_finished = not run.is_under_way and (run.weights.exists() or holds_results(results_folder(run.weights)))
    if run.is_outdated:
        notes.append(f"{run.folder} is left out, since a later search chose another learning rate for its arm.")
        return False
    if not is_finished:
        notes.append(f"{run.folder} has not finished, and is left out.")
    return is_finished


def place_in_table(run: Run) -> tuple[int, int, str, int]:
    """As in the paper: the largest size first, and within it MLM first."""
    config = Config.of_size(run.settings["size"], 1)
    order = [*OBJECTIVES, *SYSTEMS, run.title].index(run.title)
    return -config.layers * config.hidden**2, order, run.title, run.log[-1]["step"]


def name_the_untrained(arms: Sequence[Arm]) -> None:
    """Those of one size are told apart by the parts of their starts that differ."""
    untrained = [arm for arm in arms if not arm.runs and arm.size != BASELINE]
    for arm in untrained:
        starts = [other.model.start.split(", ") for other in untrained if other.size == arm.size]
        own = [part for part in arm.model.start.split(", ") if any(part not in start for start in starts)]
        arm.name = ", ".join([arm.name, *own])


def comparisons_of(arms: Sequence[Arm]) -> list[Comparison]:
    pretrained = sorted((arm for arm in arms if arm.runs), key=lambda arm: arm.mean("tokens"))
    all_terms = list(dict.fromkeys(arm.model.terms for arm in pretrained if arm.model.terms))
    found = []
    for terms in all_terms:
        differing = [own for own, *every in zip(terms, *all_terms, strict=True) if len(set(every)) > 1]
        title = ", ".join(filter(None, differing)) or ("the latest code" if differing else "")
        own = [arm for arm in pretrained if arm.model.terms == terms]
        for arm in own:
            arm.terms = title
        starts = {arm.model.start for arm in own}
        beside = [arm for arm in arms if not arm.runs and (arm.size == BASELINE or arm.model.start in starts)]
        found.append(Comparison(title, [arm for arm in arms if arm in own or arm in beside]))
    return found or [Comparison("", list(arms))]


def columns_of(rows: Sequence[Row], notes: list[str]) -> Columns:
    """A task's latest scoring has its title. Any other gets a column of its own, at the end."""
    scorings = defaultdict(list)
    for scoring in dict.fromkeys(row.scoring for row in sorted(rows, key=lambda row: -row.job.written) if not row.day):
        scorings[scoring.task].append(scoring)
    glue = [TASKS[name] for name in GLUE if name in scorings]
    columns: Columns = {task.title: (scorings[task.name][0],) for task in glue}
    if len(glue) > 1:
        columns["GLUE Avg." if len(glue) == len(GLUE) else f"Mean of {len(glue)}"] = sum(columns.values(), ())
    titles = {task.name: task.title for task in TASKS.values()} | {"custom": own_task.TITLE} | PROBES
    for name in sorted(scorings.keys() - titles.keys()):
        titles[name] = f"{name} (custom)" if name in titles.values() else name
    columns |= {title: (scorings[name][0],) for name, title in titles.items() if name in scorings}

    jobs = {row.scoring: row.job.stored for row in rows}
    for name, (latest, *others) in scorings.items():
        for number, other in enumerate(others, 1):
            changed = differences(latest, other, jobs)
            heading = f"{titles[name]} (other {'data' if {'data', 'test set'} & set(changed) else 'settings'} {number})"
            columns[heading] = (other,)
            advice = "To get one column, rerun one command that lists every arm"
            notes.append(
                f"{heading} and {titles[name]} are not compared: they differ in {', '.join(changed)}. {advice}."
            )
    return columns


def differences(one: Scoring, other: Scoring, jobs: dict[Scoring, Record]) -> list[str]:
    """An older job does not say which flags were typed. So beside it, flags are named only if nothing else differs."""
    changed = sorted({fact for fact, _ in one.facts ^ other.facts})
    if "typed" not in jobs[one] or "typed" not in jobs[other]:
        settings = [jobs[scoring]["settings"] for scoring in (one, other)]
        changed = [fact for fact in changed if not fact.startswith("--")] or list(
            map(flag, identity.changed(*settings))
        )
    return ["the version of the code" if fact == "version" else fact for fact in changed] or ["what they recorded"]
