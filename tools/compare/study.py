"""What a study's folders hold, gathered into its arms, which are the rows of its report."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from extras.systems import SYSTEMS, parts
from model import Config
from objectives import OBJECTIVES
from support import checkpoint, cli, identity, results, run_folder, upgrade
from support.checkpoint import Checkpoint, Pretraining
from support.cli import UserError, flag
from support.files import digest, read_json
from support.results import results_folder
from support.run_folder import read_config, title
from tools import probe
from train import Settings

DAY = 86400
SPEED = ("micro_batch_size", "precision", "device", "compile")  # settings that change at most the rounding
NO_TRAITS = {"objective", "seed", "continue_from", *cli.named(Settings, cli.Role.OTHER)} - set(SPEED)
OTHER_DATA = "-other-data-"
OWN_TASK = "task-"  # and its name: the folder of a named custom task, within a model's results
SEARCH = "search.json"  # in a run's folder, or in a task's within a model's results
# By task, as in a results.json, with each one's `path` and the time that it was `written`. A probe counts as a task.
# Scores on other data than a task's latest count as a task of their own, whose name has OTHER_DATA and a number.
Jobs = dict[str, dict[str, Any]]


def traits(settings: dict[str, Any], corpus: str) -> dict[str, Any]:
    """What makes an arm, beside the objective. The corpus counts by its fingerprint, and not by its name."""
    found = settings | {"data": corpus[:6], "device": settings["device"].partition(":")[0]}
    found["micro_batch_size"] = settings["micro_batch_size"] or None
    names = [field.name for field in fields(Settings) if field.name not in NO_TRAITS]
    return {name: None if found[name] == "auto" else found[name] for name in names}


class Day(NamedTuple):
    reached: Pretraining
    shape: Checkpoint | None  # without its weights and tokenizer; None if the file is gone
    jobs: Jobs
    untrained_jobs: Jobs


class StoredRun:
    def __init__(self, folder: Path, config: dict[str, Any], objectives: Sequence[str] = ()) -> None:
        """`objectives` may say where a user's file is now."""
        self.folder = folder
        self.config = config
        self.settings = config["settings"]
        self.title = title(self.settings["objective"])
        self.objective = next((one for one in objectives if title(one) == self.title), self.settings["objective"])
        self.traits = traits(self.settings, config["inputs"][run_folder.CORPUS])
        self.lineage = config["inputs"].get("lineage")
        self.days: dict[int, Day] = {}

    @property
    def records(self) -> list[dict[str, Any]]:
        """Of its first launch and of each day."""
        return [self.config, *(day.reached._asdict() for day in self.days.values())]

    @property
    def codes(self) -> list[identity.Code]:
        return [self.config["code"], *(day.shape.code for day in self.days.values() if day.shape)]

    @cached_property
    def is_from_other_code(self) -> bool | None:
        """None if its objective's file cannot be found."""
        files = parts.files(self.objective)
        if not all(path.is_file() for path in files):
            return None
        todays = identity.pretraining_code(self.settings["recipe"], files)
        return any(upgrade.code(code, files) != todays for code in self.codes)

    @property
    def final(self) -> Day:
        return self.days[self.settings["days"]]

    @property
    def ended_by(self) -> str:
        if self.final.reached.seconds >= self.settings["days"] * (self.settings["day_length"] or math.inf):
            return "time"
        return "steps" if self.final.reached.step == self.settings["steps"] else "epochs"

    @property
    def drift(self) -> float:
        """Tokens a second on its fastest day, over those on its slowest. A run of one day is cut at its log's lines."""
        marks = [(0, 0.0), *((day.reached.tokens, day.reached.seconds) for day in self.days.values())]
        if self.settings["days"] == 1 and len(log := run_folder.read_log(self.folder)) > 1:
            places = np.searchsorted([line["seconds"] for line in log], np.linspace(0, log[-1]["seconds"], 6)[1:-1])
            marks[1:1] = [(log[place]["tokens"], log[place]["seconds"]) for place in places]
        speeds = [tokens / seconds for tokens, seconds in np.diff(marks, axis=0) if seconds > 0]
        return max(speeds) / min(speeds)


@dataclass
class Arm:
    """One way of pretraining, with a run for each of its seeds; or no pretraining; or another model."""

    name: str
    size: str
    jobs: list[Jobs] = field(default_factory=list)
    runs: list[StoredRun] = field(default_factory=list)
    arch: str = ""

    @property
    def is_the_papers(self) -> bool:
        if not self.runs or self.runs[0].config["corpus"] != ["wikibooks"]:
            return False
        papers = {"recipe": "paper", "arch": "bert", "days": 5, "day_length": DAY, "steps": None, "init": None}
        return papers.items() <= self.runs[0].settings.items() and not self.runs[0].lineage


def scored_seeds(jobs: Jobs, tasks: Sequence[str]) -> list[Any]:
    """The fine-tuning seeds that have a score on all `tasks`."""
    if not all(task in jobs and jobs[task]["mean"] is not None for task in tasks):
        return []
    return sorted(set.intersection(*({run["seed"] for run in jobs[task]["runs"]} for task in tasks)))


def scores(all_jobs: Sequence[Jobs], tasks: Sequence[str]) -> list[float]:
    """For each pretraining and fine-tuning seed that has all `tasks`, the mean of their scores."""
    return [
        statistics.fmean(run["best"] for task in tasks for run in jobs[task]["runs"] if run["seed"] == seed)
        for jobs in all_jobs
        for seed in scored_seeds(jobs, tasks)
    ]


# Reading a run.


def read_run(folder: Path, objectives: Sequence[str], warnings: list[str]) -> StoredRun:
    run = StoredRun(folder, read_config(folder), objectives)
    for day in range(1, run.settings["days"] + 1):
        path = folder / f"day{day}.pt"
        if path.exists():
            shape = replace(checkpoint.read(path), weights={}, tokenizer="", resume=None)
            reached = shape.pretraining
        elif holds_results(results_folder(path)) and not is_behind(folder, day):  # only the weights were deleted
            shape = None
            reached = reached_by_log(run, day)
        else:
            continue
        if reached is None:
            raise UserError(f"{path} was not written by the run in {folder}")
        model_hash = digest(path) if shape else None
        jobs = read_jobs(results_folder(path), model_hash, warnings)
        untrained_jobs = read_jobs(results_folder(path, from_scratch=True), model_hash, warnings)
        run.days[day] = Day(reached, shape, jobs, untrained_jobs)
    return run


def first_config(config: dict[str, Any]) -> dict[str, Any]:
    """That of the run that this one continues, and so on back, as far as they are there."""
    earlier = config.get("settings", {}).get("continue_from")
    earlier_config = read_config(Path(earlier).parent) if earlier else {}
    return first_config(earlier_config) if earlier_config else config


def is_behind(folder: Path, day: int) -> bool:
    """Whether the run has been started anew, and has not got to that day yet."""
    last = checkpoint.read(folder / "last.pt").pretraining if (folder / "last.pt").exists() else None
    return last is not None and last.day < day


def reached_by_log(run: StoredRun, day: int) -> Pretraining:
    """The first line at or past the day's share of the run. It is the day's own unless --eval-every was given."""
    log = run_folder.read_log(run.folder)
    days = run.settings["days"]
    day_length = run.settings["day_length"] or math.inf
    line = next(line for line in log if days * line["step"] >= day * log[-1]["step"])
    if log[-1]["seconds"] >= days * day_length:
        line = next(line for line in log if line["seconds"] >= day * day_length)
    facts: dict[str, Any] = run.config | line | {"day": day}
    return Pretraining(*(facts[key] for key in Pretraining._fields))


# From runs to arms.


def gather(folders: Sequence[Path], objectives: Sequence[str] = ()) -> tuple[list[Arm], list[str]]:
    """The arms, in groups of one size, and a warning for all that had to be left out."""
    runs = []
    others = []
    warnings: list[str] = []
    for folder in {folder.resolve(): folder for folder in folders}.values():
        if read_config(folder):
            run = read_run(folder, objectives, warnings)
            if (folder / SEARCH).exists() and not read_search(folder, run.settings["lr"]):
                warnings.append(f"{folder} is left out, since a later search chose another rate for its row.")
            elif run.settings["days"] in run.days:
                runs.append(run)
            else:
                warnings.append(f"{folder} has not finished, and is left out.")
        elif jobs := read_jobs(folder, None, warnings):
            job = next(iter(jobs.values()))
            ending = ", no pretraining" if job["model"]["from_scratch"] else ""
            others.append(Arm(job["checkpoint"] + ending, "other", [jobs]))
    runs.sort(key=place_in_table)
    chosen_by_auto = {run.config["hardware"].split()[-1] for run in runs if run.settings["precision"] == "auto"}
    for run in runs:
        if run.traits["precision"] in chosen_by_auto:
            run.traits["precision"] = None
    days = [day for run in runs for day in run.days.values()]
    part_by_data([*(jobs for day in days for jobs in (day.jobs, day.untrained_jobs)), *(arm.jobs[0] for arm in others)])
    arms = pretrained_arms(runs, warnings) + untrained_arms(runs)
    sizes = list(dict.fromkeys(arm.size for arm in arms))
    arms = sorted(arms, key=lambda arm: sizes.index(arm.size)) + others
    shown = [pair for arm in arms for jobs in arm.jobs for pair in jobs.items()]
    for name, job in shown:
        job["has other data"] = any(other != name and theirs["task"] == job["task"] for other, theirs in shown)
    return arms, warnings


def part_by_data(all_jobs: Sequence[Jobs]) -> None:
    """Rename the jobs that were not scored as their task's latest was, so that no mean or lead takes in both."""
    seen: dict[str, list[Any]] = {}
    by_age = [(jobs, job) for jobs in all_jobs for job in jobs.values()]
    for jobs, job in sorted(by_age, key=lambda pair: -pair[1]["written"]):
        bases = seen.setdefault(job["task"], [])
        if (basis := [job[key] for key in results.BASIS]) not in bases:
            bases.append(basis)
        if number := bases.index(basis):
            jobs[f"{job['task']}{OTHER_DATA}{number}"] = jobs.pop(job["task"])


def pretrained_arms(runs: Sequence[StoredRun], warnings: list[str]) -> list[Arm]:
    """A replicate is another seed and nothing else."""
    arms: dict[tuple[str, str], Arm] = {}
    for run in runs:
        size = run.settings["size"]
        name = name_of(run, [other for other in runs if other.settings["size"] == size])
        arm = arms.setdefault((size, name), Arm(name, size, arch=run.settings["arch"]))
        seeds = [other.settings["seed"] for other in arm.runs]
        if run.settings["seed"] in seeds:
            first = arm.runs[seeds.index(run.settings["seed"])]
            warnings.append(f"{run.folder} has the settings and the seed of {first.folder}, so the two count as one.")
            first.final.jobs.update(run.final.jobs | first.final.jobs)  # the tasks that only it has still count
        else:
            arm.runs.append(run)
            arm.jobs.append(run.final.jobs)
    return list(arms.values())


def untrained_arms(runs: Sequence[StoredRun]) -> list[Arm]:
    """One for each size and architecture, with the latest job of each task, whichever run's folder that is in."""
    found: dict[tuple[str, str], dict[int, Jobs]] = {}
    jobs = [(job, name, run) for run in runs for day in run.days.values() for name, job in day.untrained_jobs.items()]
    for job, name, run in sorted(jobs, key=lambda found: found[0]["written"]):
        if OTHER_DATA in name and not any(name in other.final.jobs for other in runs):
            continue
        # A fine-tuning draws its fresh weights from its own seeds, and a probe from the run's.
        draw = run.settings["seed"] if job["task"] in probe.PROBES else -1
        found.setdefault((run.settings["size"], run.settings["arch"]), {}).setdefault(draw, {})[name] = job
    archs = list(dict.fromkeys(run.settings["arch"] for run in runs))
    arms = []
    for size, arch in sorted(found, key=lambda key: archs.index(key[1])):
        name = f"no pretraining, --arch {arch}" if len(archs) > 1 else "no pretraining"
        arms.append(Arm(name, size, list(found[size, arch].values()), arch=arch))
    return arms


def place_in_table(run: StoredRun) -> tuple[int, int, str, bool]:
    """As in the paper: the largest size first, and within it MLM first. Of two equal runs, today's code wins."""
    config = Config.of_size(run.settings["size"], 1)
    order = [*OBJECTIVES, *SYSTEMS, run.title].index(run.title)
    return -config.layers * config.hidden**2, order, run.title, bool(run.is_from_other_code)


def name_of(run: StoredRun, peers: Sequence[StoredRun]) -> str:
    """The objective, and whatever else but the seed sets the run apart from the others of its size."""
    own = run.traits
    same_recipe = [peer for peer in peers if peer.settings["recipe"] == own["recipe"]]
    same_objective = [peer for peer in same_recipe if peer.title == run.title]
    # A recipe has its own defaults, and an objective its own learning rate and flags.
    of_the_objective = ["lr", "loss_weights", *cli.owners(Settings), *SPEED]
    among = {"recipe": peers} | dict.fromkeys(of_the_objective, same_objective)
    words = [run.title]
    for name, value in own.items():
        if any(peer.traits[name] != value for peer in among.get(name, same_recipe)):
            if value is True:
                words.append(flag(name))
            elif value or name == "dropout":
                words.append(f"{flag(name)} {' '.join(map(str, value)) if isinstance(value, tuple) else value}")
    if run.lineage and any(peer.traits == own and peer.lineage != run.lineage for peer in same_objective):
        words.append(f"continued from {run.lineage[:6]}")
    return ", ".join(words)


# Reading a results folder's fine-tunings and probes.


def holds_results(folder: Path) -> bool:
    names = ["results.json", f"{OWN_TASK}*/results.json", probe.STORED.format("*")]
    return any(any(folder.glob(name)) for name in names)


def read_jobs(folder: Path, model_hash: str | None, warnings: list[str]) -> Jobs:
    """The latest job of each task, for the model with that hash or else for the latest model."""
    jobs: Jobs = {}
    found = [*fine_tunings(folder), *probes(folder)]
    for own in sorted(folder.glob(f"{OWN_TASK}*")):
        found += [job | {"task": own.name.removeprefix(OWN_TASK)} for job in fine_tunings(own)]
    for job in found:
        if job["model"]["hash"] != (model_hash or found[0]["model"]["hash"]):
            warnings.append(f"{folder} has results of an earlier checkpoint by that name, which are left out.")
        elif job["task"] in jobs:
            warnings.append(f"{folder} also has results under other settings or data. The latest are shown.")
        else:
            jobs[job["task"]] = job
    return jobs


def fine_tunings(folder: Path) -> list[dict[str, Any]]:
    if not (folder / "results.json").exists():
        return []
    jobs = results.read_merged(folder)
    for job in jobs:
        job["path"] = folder / job["folder"]
        job["written"] = max((path.stat().st_mtime for path in job["path"].glob("job.json")), default=0)
        job["search"] = read_search(job["path"].parent, job["settings"]["lr"])
    return jobs


def read_search(folder: Path, rate: float) -> dict[str, Any] | None:
    """The record of the search that chose this rate, if one did."""
    search = read_json(folder / SEARCH, 1) if (folder / SEARCH).exists() else None
    return search if search and search["chosen"] == rate else None


def probes(folder: Path) -> list[dict[str, Any]]:
    jobs = []
    for path in sorted(folder.glob(probe.STORED.format("*")), key=lambda path: -path.stat().st_mtime):
        stored = probe.read_stored(path)
        about = {key: stored[key] for key in ("checkpoint", "model", "data")}
        about |= {"path": path, "written": path.stat().st_mtime, "stored": stored, "settings": {}, "metric": ""}
        for name in probe.PROBES:
            only_run = {"seed": None, "best": stored[name], "last": stored[name], "code": stored["code"]}
            jobs.append(about | {"task": name, "mean": stored[name], "runs": [only_run]})
    return jobs
