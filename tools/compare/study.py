"""What a study's folders hold, gathered into the rows of its report."""

import itertools
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from extras.systems import OWN_FLAGS, SYSTEMS
from objectives import OBJECTIVES
from support.cli import UserError, flag
from support.files import digest, read_json
from support.finetuning import results
from support.pretraining import run_folder
from support.pretraining.settings import Settings
from support.weights import checkpoint
from support.weights.checkpoint import Checkpoint, Pretraining

Jobs = dict[str, dict[str, Any]]  # the `tasks` of a results.json
DAY = 86400


class Day(NamedTuple):
    reached: Pretraining
    shape: Checkpoint  # without its weights and tokenizer
    jobs: Jobs
    untrained_jobs: Jobs


@dataclass
class Run:
    folder: Path
    config: dict[str, Any]
    days: dict[int, Day]

    @property
    def settings(self) -> dict[str, Any]:
        return self.config["settings"]

    @property
    def final(self) -> Day:
        return self.days[self.settings["days"]]

    @property
    def ended_by(self) -> str:
        day_length = self.settings["day_length"]
        if day_length and self.final.reached.seconds >= self.settings["days"] * day_length:
            return "time"
        return "steps" if self.final.reached.step == self.settings["steps"] else "epochs"

    @property
    def drift(self) -> float:
        """Tokens a second on its fastest day, over those on its slowest. The work a token is the same on all."""
        marks = [(0, 0.0), *((day.reached.tokens, day.reached.seconds) for day in self.days.values())]
        speeds = []
        for (tokens_before, start), (tokens, end) in itertools.pairwise(marks):
            if end > start:
                speeds.append((tokens - tokens_before) / (end - start))
        return max(speeds) / min(speeds)


@dataclass
class Row:
    """One way of pretraining, with a run for each of its seeds; or no pretraining; or another model."""

    name: str
    size: str
    jobs: list[Jobs] = field(default_factory=list)
    runs: list[Run] = field(default_factory=list)
    arch: str = ""

    @property
    def is_the_papers(self) -> bool:
        if not self.runs or self.runs[0].config["corpus"] != ["wikibooks"]:
            return False
        papers = {"recipe": "paper", "arch": "bert", "days": 5, "day_length": DAY, "steps": None, "init": None}
        return papers.items() <= self.runs[0].settings.items()


def scores(all_jobs: Sequence[Jobs], tasks: Sequence[str]) -> list[float]:
    """For each pretraining and fine-tuning seed that has all `tasks`, the mean of their scores."""
    values = []
    for jobs in all_jobs:
        if tasks and all(task in jobs and jobs[task]["mean"] is not None for task in tasks):
            by_seed = [{run["seed"]: run["best"] for run in jobs[task]["runs"]} for task in tasks]
            seeds = sorted(set(by_seed[0]).intersection(*by_seed))
            values += [statistics.fmean(task[seed] for task in by_seed) for seed in seeds]
    return values


def read_jobs(folder: Path, model_hash: str | None, warnings: list[str]) -> Jobs:
    if not (folder / "results.json").exists():
        return {}
    merged = read_json(folder / "results.json", results.FORMAT)
    if model_hash and merged["tasks"] and merged["model"]["hash"] != model_hash:
        warnings.append(f"{folder} is of an earlier checkpoint by that name, and is left out.")
        return {}
    return merged["tasks"]


def read_run(folder: Path, warnings: list[str]) -> Run:
    run = Run(folder, read_json(folder / "config.json", run_folder.FORMAT), days={})
    for day in range(1, run.settings["days"] + 1):
        path = folder / f"day{day}.pt"
        if not path.exists():
            continue
        saved = checkpoint.read(path)
        if saved.pretraining is None:
            raise UserError(f"{path} was not written by the run in {folder}")
        model_hash = digest(path)
        jobs = read_jobs(results.default_folder("", path, from_scratch=False), model_hash, warnings)
        untrained_jobs = read_jobs(results.default_folder("", path, from_scratch=True), model_hash, warnings)
        run.days[day] = Day(saved.pretraining, replace(saved, weights={}, tokenizer=""), jobs, untrained_jobs)
    return run


def gather(folders: Sequence[Path]) -> tuple[list[Row], list[str]]:
    """The rows, in groups of one size, and a warning for all that had to be left out."""
    runs = []
    others = []
    warnings: list[str] = []
    for folder in {folder.resolve(): folder for folder in folders}.values():
        if (folder / "config.json").exists():
            run = read_run(folder, warnings)
            if run.settings["days"] in run.days:
                runs.append(run)
            else:
                warnings.append(f"{folder} has not finished, and is left out.")
        elif jobs := read_jobs(folder, None, warnings):
            job = next(iter(jobs.values()))
            ending = ", no pretraining" if job["model"]["from_scratch"] else ""
            others.append(Row(job["checkpoint"] + ending, "other", [jobs]))
    return rows_of(sorted(runs, key=place_in_table)) + others, warnings


def rows_of(runs: Sequence[Run]) -> list[Row]:
    rows: dict[tuple[str, str], Row] = {}
    for run in runs:
        size = run.settings["size"]
        name = name_of(run, [other for other in runs if other.settings["size"] == size])
        row = rows.setdefault((size, name), Row(name, size, arch=run.settings["arch"]))
        row.runs.append(run)
        row.jobs.append(run.final.jobs)
    has_several_archs = len({run.settings["arch"] for run in runs}) > 1
    for run in runs:
        size = run.settings["size"]
        arch = run.settings["arch"]
        name = f"no pretraining, --arch {arch}" if has_several_archs else "no pretraining"
        for day in run.days.values():
            if day.untrained_jobs:
                rows.setdefault((size, name), Row(name, size, [day.untrained_jobs], arch=arch))
    sizes = list(dict.fromkeys(row.size for row in rows.values()))
    return sorted(rows.values(), key=lambda row: sizes.index(row.size))


def place_in_table(run: Run) -> tuple[int, int]:
    """As in the paper: the largest size first, and within it MLM first."""
    config = run.final.shape.config
    objective = run.settings["objective"]
    return -config.layers * config.hidden**2, [*OBJECTIVES, *SYSTEMS, objective].index(objective)


def name_of(run: Run, peers: Sequence[Run]) -> str:
    """The objective, and whatever else but the seed sets the run apart from the others of its size."""

    def settings_of(run: Run) -> dict[str, Any]:
        settings = asdict(Settings()) | run.settings  # an older run lacks the newer settings
        settings["data"] = run.config["inputs"]["corpus (--data)"][:6]
        settings["corruptions"] = " ".join(settings["corruptions"])
        ignored = (run_folder.FREE | {"seed", "objective"}) - {"data", "init", "teacher", "stop_words"}
        return {name: value for name, value in settings.items() if name not in ignored}

    own = settings_of(run)
    objective = run.settings["objective"]
    same_recipe = [peer for peer in peers if peer.settings["recipe"] == own["recipe"]]
    same_objective = [peer for peer in same_recipe if peer.settings["objective"] == objective]
    # A recipe has its own defaults, and an objective its own learning rate and flags.
    among = {"recipe": peers} | dict.fromkeys(["lr", *OWN_FLAGS], same_objective)
    apart = [name for name in own if any(settings_of(peer)[name] != own[name] for peer in among.get(name, same_recipe))]
    return ", ".join([objective, *(f"{flag(name)} {own[name]}" for name in apart)])
