"""Fine-tuning results on disk: a folder for each task, settings and seed, and the results.json that merges them."""

import dataclasses
import statistics
import time
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from support import code
from support.files import digest, lock, make_folder, read_json, write_json
from support.finetuning import holding_out, resuming
from support.finetuning.tasks import Job, Outcome
from support.runtime import Runtime
from support.weights import checkpoint
from support.weights.checkpoint import Checkpoint, Head

FORMAT = 1
RECIPE = ("epochs", "lr", "batch_size", "max_length", "max_train", "max_eval", "eval_every", "no_early_stop")
HASHED_UNLESS = {"freeze_embeddings": False, "dropout": 0.1}  # so that results from before these flags are still found


def default_folder(name: str, path: Path | None, from_scratch: bool) -> Path:
    scratch = "-scratch" if from_scratch else ""
    if path is None:
        return Path("results", name.replace("/", "--") + scratch)
    path = path.resolve() if path.is_dir() else path
    return path.with_name(f"{path.name.removesuffix('.pt')}{scratch}-results")


def open_job(out: Path, job: Job, precision: str) -> Path:
    """The folder for all seeds of one task. Its name hashes the model, the settings and the data."""
    flags = dataclasses.asdict(job.settings)
    train = job.examples.get("train", [])
    dev = job.examples["dev"]
    model = {"hash": job.source.hash} | {key: flags[key] for key in ("from_scratch", "eval_only", "pooling")}
    settings = {key: flags[key] for key in RECIPE} | {"precision": precision}
    settings |= {key: flags[key] for key, former in HASHED_UNLESS.items() if flags[key] != former}
    data = digest(job.classes, train, dev)
    description = {
        "format": FORMAT,
        "task": job.task.name,
        "used": time.time(),
        "metric": job.task.metric,
        "train_rows": len(train),
        "dev_rows": sum(example.label is not None for example in dev),
        "checkpoint": job.settings.ckpt,
        "model": model,
        "settings": settings,
        "data": data,
    }
    folder = out / job.task.name / digest(model, settings, data)[:12]
    make_folder(folder)
    if job.task.kinds:
        description["kind"] = job.settings.kind
    if "dev" not in job.paths:
        how = {"files": list(map(str, job.paths["train"])), "seed": holding_out.SEED, "share": holding_out.SHARE}
        write_json(folder / "split.json", how | {"dev_rows": [int(example.id) for example in dev]})
    write_json(folder / "job.json", description)
    return folder


def split_hashes(job: Job) -> dict[str, str]:
    return {split: digest(job.examples[split]) for split in job.scored_splits}


def is_finished(folder: Path, job: Job) -> bool:
    """Whether a seed's folder holds all that is asked for."""
    if not (folder / "result.json").exists() or (job.settings.save_best and not (folder / "best.pt").exists()):
        return False
    if job.settings.predictions and not (folder / f"{job.predicted_split}.jsonl").exists():
        return False
    return split_hashes(job).items() <= read_json(folder / "result.json", FORMAT)["splits"].items()


def is_from_other_code(result: dict[str, Any]) -> bool:
    return result.get("code") != code.of("fine-tuning")


def write_seed(folder: Path, job: Job, seed: int, outcome: Outcome, runtime: Runtime) -> None:
    """result.json comes last, since it says that the seed is finished."""
    scores: dict[str, float] = {}
    for split in job.scored_splits:
        job.task.files.write(folder, job, split, outcome.predictions[split], outcome.probabilities[split])
        prefix = "" if split == "dev" else split.removeprefix("dev_") + "_"
        scores |= {prefix + metric: value for metric, value in outcome.scores[split].items()}
    settings = job.settings
    if settings.save_best:
        labels = list(job.classes or ["score"])
        kind = job.task.kind
        texts = 1 + any(example.text2 is not None for example in job.examples["dev"])
        head = Head(
            kind.head, job.task.name, labels, settings.pooling, settings.max_length, kind.multi_label or None, texts
        )
        best = Checkpoint.of(outcome.network, job.source.tokenizer, head, settings, job.source.rehearsal)
        checkpoint.write(folder / "best.pt", dataclasses.replace(best, weights=kind.stored(best.weights)))
        print(f"{job.task.name}, seed {seed}: saved {folder / 'best.pt'}")
    best_score = scores.get(job.task.metric)
    result = {
        "format": FORMAT,
        "seed": seed,
        "best": best_score,
        "last": outcome.history[-1][1] if outcome.history else best_score,
        "scores": scores,
        "history": outcome.history,
        "splits": split_hashes(job),
        "hardware": runtime.hardware(),
        "code": code.of("fine-tuning"),
    }
    write_json(folder / "result.json", result)
    (folder / resuming.FILE).unlink(missing_ok=True)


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
    rows = [("task", "metric", "mean (std)", "seeds", "train", "dev", "beside it")]
    for task in tasks:
        job = merged["tasks"].get(task)
        if job is None:  # another process has since used the folder for another model
            continue
        runs = [{"last": run["last"], **run["scores"]} for run in job["runs"]]
        names = [name for name in runs[0] if name != job["metric"] and all(run.get(name) is not None for run in runs)]
        beside = ", ".join(f"{name} {rounded(statistics.fmean(run[name] for run in runs))}" for name in names)
        rows.append(
            (task, job["metric"], show(job), str(len(runs)), f"{job['train_rows']:,}", f"{job['dev_rows']:,}", beside)
        )
    if "glue_average" in merged and set(tasks) & set(glue):
        rows.append(("GLUE", "average", show(merged["glue_average"]), "", "", "", ""))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
