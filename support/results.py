"""Fine-tuning results on disk: a folder for each task, settings and seed, and the results.json that merges them."""

import json
import statistics
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from support.benchmarks import LAYOUTS, Example
from support.files import digest, lock, make_folder, read_json, write_json, write_text

FORMAT = 1
GLUE = ("cola", "sst2", "mrpc", "stsb", "qqp", "mnli", "qnli", "rte")


def default_folder(name: str, path: Path | None, from_scratch: bool) -> Path:
    ending = "-scratch-results" if from_scratch else "-results"
    if path is None:
        return Path("results", name.replace("/", "--") + "-scratch" * from_scratch)
    path = path.resolve() if path.is_dir() else path
    return path.with_name(path.name.removesuffix(".pt") + ending)


def open_job(out: Path, task: str, description: dict[str, Any]) -> Path:
    """The folder for all seeds of one task. Its name hashes all that the scores depend on, so none is ever stale."""
    folder = out / task / digest(description["model"], description["settings"], description["data"])[:12]
    make_folder(folder)
    write_json(folder / "job.json", {"format": FORMAT, "task": task, "used": time.time(), **description})
    return folder


def deviation(scores: Sequence[float]) -> float | None:
    return statistics.stdev(scores) if len(scores) > 1 else None


def merge(out: Path) -> dict[str, Any]:
    """Write results.json. `tasks` has the latest job of each task for the latest model, and `others` the rest."""
    with lock(out / ".lock"):
        jobs = sorted(filter(None, map(summarise, out.glob("*/*/job.json"))), key=lambda job: -job.pop("used"))
        merged: dict[str, Any] = {"format": FORMAT, "model": jobs[0]["model"] if jobs else None, "tasks": {}}
        for job in jobs:
            if job["model"] == merged["model"] and job["task"] not in merged["tasks"]:
                merged["tasks"][job["task"]] = job
            else:
                merged.setdefault("others", []).append(job)
        if average := glue_average(merged["tasks"]):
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


def glue_average(tasks: dict[str, Any]) -> dict[str, Any] | None:
    """The mean of the eight means. Its deviation is over the seeds that all eight have."""
    if not all(task in tasks and tasks[task]["mean"] is not None for task in GLUE):
        return None
    by_seed = [{run["seed"]: run["best"] for run in tasks[task]["runs"]} for task in GLUE]
    seeds = set(by_seed[0]).intersection(*by_seed)
    averages = [statistics.fmean(scores[seed] for scores in by_seed) for seed in seeds]
    return {"mean": statistics.fmean(tasks[task]["mean"] for task in GLUE), "std": deviation(averages)}


def write_predictions(
    folder: Path, task: str, split: str, classes: Sequence[str], examples: Sequence[Example], predictions: Sequence[Any]
) -> None:
    """SQuAD's for the official evaluator, GLUE's test sets for the leaderboard, and all others as JSON Lines."""
    pairs = list(zip(examples, predictions, strict=True))
    if task == "squad":
        write_json(folder / f"{split}.json", {example.id: answer for example, answer in pairs})
    elif task in GLUE and split.startswith("test"):
        name = LAYOUTS[task].folder + ("" if task != "mnli" else "-m" if split == "test" else "-mm")
        if task == "stsb":
            predictions = [f"{min(5, max(0, score)):.3f}" for score in predictions]
        elif task in ("mnli", "qnli", "rte"):
            predictions = [classes[number] for number in predictions]
        lines = [f"{index}\t{prediction}\n" for index, prediction in enumerate(predictions)]
        write_text(folder / f"{name}.tsv", "index\tprediction\n" + "".join(lines))
    else:

        def named(label: Any) -> Any:
            return classes[label] if classes and label is not None else label

        rows = [{"index": int(e.id), "prediction": named(p), "label": named(e.label)} for e, p in pairs]
        write_text(folder / f"{split}.jsonl", "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))


def show(score: dict[str, Any]) -> str:
    if score["mean"] is None:
        return "no labels"
    return f"{score['mean']:.2f}" + ("" if score["std"] is None else f" ({score['std']:.2f})")


def table(merged: dict[str, Any], tasks: Sequence[str]) -> str:
    rows = [("task", "metric", "mean (std)", "seeds", "train", "dev", "beside it")]
    for task in tasks:
        job = merged["tasks"].get(task)
        if job is None:  # another process has since used the folder for another model
            continue
        runs = [{"last": run["last"], **run["scores"]} for run in job["runs"]]
        names = [name for name in runs[0] if name != job["metric"] and all(run.get(name) is not None for run in runs)]
        beside = ", ".join(f"{name} {statistics.fmean(run[name] for run in runs):.2f}" for name in names)
        rows.append(
            (task, job["metric"], show(job), str(len(runs)), f"{job['train_rows']:,}", f"{job['dev_rows']:,}", beside)
        )
    if "glue_average" in merged and set(tasks) & set(GLUE):
        rows.append(("GLUE", "average", show(merged["glue_average"]), "", "", "", ""))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
