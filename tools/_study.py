"""What a study's folders hold, gathered into the rows of its report."""

import itertools
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import train
from extras.systems import OWN_FLAGS, SYSTEMS
from objectives import OBJECTIVES
from support import pretrained, results
from support.cli import flag
from support.files import read_json
from support.pretraining import run_folder

Jobs = dict[str, dict[str, Any]]  # the `tasks` of a results.json
BULK = ("model", "tokenizer")
DAY = 86400


@dataclass
class Run:
    folder: Path
    config: dict[str, Any]
    days: dict[int, dict[str, Any]]  # each day file's record, with its fine-tuning results under "jobs"

    @property
    def final(self) -> dict[str, Any] | None:
        return self.days.get(self.config["settings"]["days"])

    @property
    def ended_by(self) -> str:
        settings, final = self.config["settings"], self.final or {}
        if settings["day_length"] and final["seconds"] >= settings["days"] * settings["day_length"]:
            return "time"
        return "steps" if final["step"] == settings["steps"] else "epochs"

    @property
    def drift(self) -> float:
        """Tokens a second on its fastest day, over those on its slowest. The work a token is the same on all."""
        marks = [(0, 0.0), *((record["tokens"], record["seconds"]) for record in self.days.values())]
        speeds = [(b[0] - a[0]) / (b[1] - a[1]) for a, b in itertools.pairwise(marks) if b[1] > a[1]]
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
        return papers.items() <= self.runs[0].config["settings"].items()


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
    config, days = read_json(folder / "config.json", run_folder.FORMAT), {}
    for day in range(1, config["settings"]["days"] + 1):
        if (path := folder / f"day{day}.pt").exists():
            record = {key: value for key, value in pretrained.load(str(path)).items() if key not in BULK}
            for key, scratch in {"jobs": False, "untrained_jobs": True}.items():
                record[key] = read_jobs(results.default_folder("", path, scratch), record["hash"], warnings)
            days[day] = record
    return Run(folder, config, days)


def gather(folders: Sequence[Path]) -> tuple[list[Row], list[str]]:
    """The rows, in groups of one size, and a warning for all that had to be left out."""
    runs, others, warnings = [], [], list[str]()
    for folder in {folder.resolve(): folder for folder in folders}.values():
        if (folder / "config.json").exists():
            run = read_run(folder, warnings)
            if run.final:
                runs.append(run)
            else:
                warnings.append(f"{folder} has not finished, and is left out.")
        elif jobs := read_jobs(folder, None, warnings):
            job = next(iter(jobs.values()))
            others.append(Row(job["checkpoint"] + ", no pretraining" * job["model"]["from_scratch"], "other", [jobs]))

    runs.sort(key=place_in_table)
    rows: dict[tuple[str, str], Row] = {}
    for run in runs:
        size = run.config["settings"]["size"]
        name = name_of(run, [other for other in runs if other.config["settings"]["size"] == size])
        row = rows.setdefault((size, name), Row(name, size, arch=run.config["settings"]["arch"]))
        row.runs.append(run)
        row.jobs.append((run.final or {})["jobs"])
    for run in runs:
        for record in run.days.values():
            if record["untrained_jobs"]:
                size = run.config["settings"]["size"]
                has_several = len({other.config["settings"]["arch"] for other in runs}) > 1
                name = "no pretraining" + f", --arch {record['arch']}" * has_several
                rows.setdefault((size, name), Row(name, size, [record["untrained_jobs"]], arch=record["arch"]))
    sizes = list(dict.fromkeys(row.size for row in rows.values()))
    return sorted(rows.values(), key=lambda row: sizes.index(row.size)) + others, warnings


def place_in_table(run: Run) -> tuple[int, int]:
    """As in the paper: the largest size first, and within it MLM first."""
    shape, objective = (run.final or {})["architecture"], run.config["settings"]["objective"]
    return -shape["layers"] * shape["hidden"] ** 2, [*OBJECTIVES, *SYSTEMS, objective].index(objective)


def name_of(run: Run, peers: Sequence[Run]) -> str:
    """The objective, and whatever else but the seed sets the run apart from the others of its size."""

    def settings_of(run: Run) -> dict[str, Any]:
        settings = asdict(train.Settings()) | run.config["settings"]  # an older run lacks the newer settings
        settings |= {
            "data": run.config["inputs"]["corpus (--data)"][:6],
            "corruptions": " ".join(settings["corruptions"]),
        }
        ignored = (run_folder.FREE | {"seed", "objective"}) - {"data", "init", "teacher", "stop_words"}
        return {name: value for name, value in settings.items() if name not in ignored}

    own, objective = settings_of(run), run.config["settings"]["objective"]
    same_recipe = [peer for peer in peers if peer.config["settings"]["recipe"] == own["recipe"]]
    same_objective = [peer for peer in same_recipe if peer.config["settings"]["objective"] == objective]
    # A recipe has its own defaults, and an objective its own learning rate and flags.
    among = {"recipe": peers} | dict.fromkeys(["lr", *OWN_FLAGS], same_objective)
    apart = [name for name in own if any(settings_of(peer)[name] != own[name] for peer in among.get(name, same_recipe))]
    return ", ".join([objective, *(f"{flag(name)} {own[name]}" for name in apart)])
