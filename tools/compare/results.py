"""A results folder's fine-tunings and probes, as the report needs them."""

from pathlib import Path
from typing import Any

from support.files import read_json
from support.finetuning import results
from tools import probe
from tools.probe.treebank import PROBES

# By task, as in a results.json, with each one's `path` and the time that it was `written`. A probe counts as a task.
Jobs = dict[str, dict[str, Any]]


def holds_results(folder: Path) -> bool:
    return (folder / "results.json").exists() or any(folder.glob(probe.STORED.format("*")))


def read_jobs(folder: Path, model_hash: str | None, warnings: list[str]) -> Jobs:
    """The latest job of each task, for the model with that hash or else for the latest model."""
    jobs: Jobs = {}
    found = [*fine_tunings(folder), *probes(folder)]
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
    merged = read_json(folder / "results.json", results.FORMAT)
    jobs = [*merged["tasks"].values(), *merged.get("others", [])]
    for job in jobs:
        job["path"] = folder / job["folder"]
        job["written"] = max((path.stat().st_mtime for path in job["path"].glob("job.json")), default=0)
    return jobs


def probes(folder: Path) -> list[dict[str, Any]]:
    jobs = []
    for path in sorted(folder.glob(probe.STORED.format("*")), key=lambda path: -path.stat().st_mtime):
        stored = read_json(path, probe.FORMAT)
        about = {key: stored[key] for key in ("checkpoint", "model", "data")}
        about |= {"path": path, "written": path.stat().st_mtime, "stored": stored, "settings": {}}
        for name in PROBES:
            only_run = {"seed": None, "best": stored[name], "last": stored[name], "code": stored["code"]}
            jobs.append(about | {"task": name, "mean": stored[name], "runs": [only_run]})
    return jobs
