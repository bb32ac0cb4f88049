"""Fine-tuning results on disk: a folder for each task, settings and seed, and the results.json that merges them."""

import dataclasses
import statistics
import time
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

from support.cli import Role, named, note
from support.files import code_hash, digest, lock, make_folder, read_json, write_json
from support.jobs import RESUME_FILE, Job, Outcome, with_features
from support.runtime import Runtime

FORMAT = 1


def sweep(
    jobs: Sequence[Job], glue: Collection[str], run_seed: Callable[[Job, int, Runtime], Outcome], runtime: Runtime
) -> None:
    """Run every job and seed that is not finished yet, and print the table of scores. `glue` names GLUE's tasks."""
    asked = jobs[0].settings
    if jobs[0].predicting:
        jobs[0].predicting.check(jobs)
    if path := jobs[0].source.path:
        out = Path(asked.out or results_folder(path, asked.from_scratch))
    else:  # a model on the Hub
        out = Path(asked.out or f"results/{asked.ckpt.replace('/', '--')}{'-scratch' if asked.from_scratch else ''}")

    for job in map(with_features, jobs):
        job_folder = open_job(out, job, runtime.precision)
        for seed in dict.fromkeys(job.settings.seeds):
            folder = job_folder / f"seed{seed}"
            make_folder(folder)
            with lock(folder / ".lock"):  # the same job elsewhere is waited for, not repeated
                if is_finished(folder, job):
                    print(f"{job.task.name}, seed {seed}: finished before")
                    if read_json(folder / "result.json").get("code") != code_hash("fine-tuning"):
                        note(f"that score came from other code. To redo it, move {folder} away")
                else:
                    outcome = run_seed(dataclasses.replace(job, folder=folder), seed, runtime)
                    write_seed(folder, job, seed, outcome, runtime)
                    del outcome  # its network
            merged = merge(out, glue)
        job.task.finish(job, job_folder)
    print(f"\n{table(merged, [job.task.name for job in jobs], glue)}\n")
    print("Dev scores" if asked.eval_only else "Each seed counts with its best dev score", f"({out / 'results.json'})")


def results_folder(model: Path, from_scratch: bool = False) -> Path:
    """Beside the checkpoint, or beside a Hugging Face folder."""
    model = model.resolve() if model.is_dir() else model
    return model.with_name(f"{model.name.removesuffix('.pt')}{'-scratch' if from_scratch else ''}-results")


def open_job(out: Path, job: Job, precision: str) -> Path:
    """The folder for all seeds of one task. Its name hashes the model, the settings and the data."""
    flags = dataclasses.asdict(job.settings)
    defaults = type(job.settings)
    train = job.examples.get("train", [])
    dev = job.examples["dev"]
    model = {"hash": job.source.hash} | {key: flags[key] for key in named(defaults, Role.MODEL)}
    settings = {key: flags[key] for key in named(defaults, Role.RESULT)} | {"precision": precision}
    settings |= {key: flags[key] for key in named(defaults, Role.ADDED) if flags[key] != getattr(defaults, key)}
    data = digest(job.task.classes, train, dev)
    description = {
        "format": FORMAT,
        "task": job.task.name,
        "used": time.time(),
        "metric": job.task.metric.name,
        "train_rows": len(train),
        "dev_rows": sum(example.label is not None for example in dev),
        "checkpoint": job.settings.ckpt,
        "model": model,
        "settings": settings,
        "data": data,
    }
    folder = out / job.task.name / digest(model, settings, data)[:12]
    make_folder(folder)
    write_json(folder / "job.json", description | job.details)
    return folder


def split_hashes(job: Job) -> dict[str, str]:
    return {split: digest(job.examples[split]) for split in job.scored_splits}


def is_finished(folder: Path, job: Job) -> bool:
    """Whether a seed's folder holds all that is asked for."""
    if not (folder / "result.json").exists() or (job.predicting and job.predicting.lacks_a_file(folder, job)):
        return False
    return split_hashes(job).items() <= read_json(folder / "result.json", FORMAT)["splits"].items()


def write_seed(folder: Path, job: Job, seed: int, outcome: Outcome, runtime: Runtime) -> None:
    """result.json comes last, since it says that the seed is finished."""
    scores: dict[str, float] = {}
    for split, found in outcome.splits.items():
        job.task.files.write(folder, job, split, found.predictions, found.probabilities)
        prefix = "" if split == "dev" else split.removeprefix("dev_") + "_"
        scores |= {prefix + metric: value for metric, value in found.scores.items()}
    if job.predicting:
        job.predicting.write_seed(folder, job, seed, outcome)
    best_score = scores.get(job.task.metric.name)
    result = {
        "format": FORMAT,
        "seed": seed,
        "best": best_score,
        "last": outcome.history[-1][1] if outcome.history else best_score,
        "scores": scores,
        "history": outcome.history,
        "splits": split_hashes(job),
        "hardware": runtime.hardware(),
        "code": code_hash("fine-tuning"),
    }
    write_json(folder / "result.json", result)
    (folder / RESUME_FILE).unlink(missing_ok=True)


def deviation(scores: Sequence[float]) -> float | None:
    return statistics.stdev(scores) if len(scores) > 1 else None


def merge(out: Path, glue: Collection[str]) -> dict[str, Any]:
    """Write results.json. `tasks` has the latest job of each task for the latest model, and `others` the rest."""
    with lock(out / ".lock"):
        jobs = sorted(filter(None, map(summarise, out.glob("*/*/job.json"))), key=lambda job: -job.pop("used"))
        merged: dict[str, Any] = {"format": FORMAT, "model": jobs[0]["model"] if jobs else None, "tasks": {}}
        for job in jobs:
            if job["model"] == merged["model"] and job["task"] not in merged["tasks"]:
                merged["tasks"][job["task"]] = job
            else:
                merged.setdefault("others", []).append(job)
        if average := glue_average(merged["tasks"], glue):
            merged["glue_average"] = average
        write_json(out / "results.json", merged)
    return merged


def summarise(path: Path) -> dict[str, Any] | None:
    job = read_json(path, FORMAT)
    runs = sorted((read_json(file, FORMAT) for file in path.parent.glob("seed*/result.json")), key=lambda r: r["seed"])
    scores = [run["best"] for run in runs if run["best"] is not None]
    for stored in (job, *runs):
        del stored["format"]
    summary = {"metric": job["metric"], "mean": statistics.fmean(scores) if scores else None, "std": deviation(scores)}
    return {**summary, **job, "folder": f"{job['task']}/{path.parent.name}", "runs": runs} if runs else None


def glue_average(tasks: dict[str, Any], glue: Collection[str]) -> dict[str, Any] | None:
    """The mean of the eight means. Its deviation is over the seeds that all eight have."""
    if not all(task in tasks and tasks[task]["mean"] is not None for task in glue):
        return None
    by_seed = [{run["seed"]: run["best"] for run in tasks[task]["runs"]} for task in glue]
    seeds = set(by_seed[0]).intersection(*by_seed)
    averages = [statistics.fmean(scores[seed] for scores in by_seed) for seed in seeds]
    return {"mean": statistics.fmean(tasks[task]["mean"] for task in glue), "std": deviation(averages)}


def show(score: dict[str, Any]) -> str:
    if score["mean"] is None:
        return "no labels"
    return f"{score['mean']:.2f}" + ("" if score["std"] is None else f" ({score['std']:.2f})")


def rounded(value: float) -> str:
    """An error in the user's units may be far below 0.01."""
    return f"{value:.2g}" if 0 < abs(value) < 0.1 else f"{value:.2f}"


def table(merged: dict[str, Any], tasks: Sequence[str], glue: Collection[str]) -> str:
    rows = [["task", "metric", "mean (std)", "seeds", "train", "dev", "beside it"]]
    for task in tasks:
        job = merged["tasks"].get(task)
        if job is None:  # another process has since used the folder for another model
            continue
        runs = [{"last": run["last"], **run["scores"]} for run in job["runs"]]
        names = [name for name in runs[0] if name != job["metric"] and all(run.get(name) is not None for run in runs)]
        beside = ", ".join(f"{name} {rounded(statistics.fmean(run[name] for run in runs))}" for name in names)
        counts = [f"{count:,}" for count in (len(runs), job["train_rows"], job["dev_rows"])]
        rows.append([task, job["metric"], show(job), *counts, beside])
    if "glue_average" in merged and set(tasks) & set(glue):
        rows.append(["GLUE", "average", show(merged["glue_average"]), "", "", "", ""])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
