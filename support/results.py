"""Fine-tuning results on disk: a folder for each job and seed, and the results.json that merges them.

A job's record is its job.json. That has its identity, under the keys that results.json shows: `model`, `settings`,
`metric`, `data` (the train and dev sets), `splits` (each scored one) and `code`.
"""

import contextlib
import statistics
import time
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

from support import checkpoint, cli, identity, upgrade
from support.cli import STOP_SIGNALS, Flags, Role, UserError, catching
from support.examples import Splits
from support.files import Record, check_ours, digest, lock, make_folder, read_json, write_json
from support.identity import Identity, differences, place_for
from support.optimizer import Diverged
from support.seed_state import RESUME_FILE

FORMAT = 1
ALL_ROWS = "_all_rows"  # after a metric's name, for its score over the texts that training has seen too
MODEL_FLAGS = ("from_scratch", "eval_only", "pooling")  # results.json lists these with the model
BASIS = ("metric", "data")  # of a record, what two models must share for their scores to be compared


def results_folder(model: Path, from_scratch: bool = False) -> Path:
    """Beside the checkpoint, or beside a Hugging Face folder."""
    model = model.resolve() if model.is_dir() else model
    return model.with_name(f"{model.name.removesuffix('.pt')}{'-scratch' if from_scratch else ''}-results")


def choose_folder(out: str | None, ckpt: str, model: Path | None, from_scratch: bool) -> Path:
    """`model` is where --ckpt was found, or None for the Hub."""
    if out:
        folder = Path(out)
    elif model:
        folder = results_folder(model, from_scratch)
    else:
        folder = Path("results", ckpt.replace("/", "--") + ("-scratch" if from_scratch else ""))
    check_ours(folder / "results.json", r'\A\{\s*"format": \d+,\s*"model":', "--out")
    return folder


# A job.


class Task(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def metrics(self) -> Sequence[str]: ...
    @property
    def classes(self) -> Sequence[str]: ...


def record_of(task: Task, settings: object, flags: Flags, model_hash: str, examples: Splits) -> Record:
    """A job.json, from finetune.Settings or a subclass. Of those, `flags` were on the command line."""
    values = {"eval_only": False, "pooling": "cls"} | upgrade.ADDED_JOB_FLAGS | vars(settings)
    names = dict.fromkeys([*cli.named(type(settings), Role.RESULT), *upgrade.ADDED_JOB_FLAGS])
    stored_flags = {name: flags[name] for name in names if name in flags and name != "from_scratch"}
    if isinstance(stored_flags.get("lr"), float):  # it is stored as a list, since a search has several
        stored_flags["lr"] = [stored_flags["lr"]]
    others = [*cli.named(type(settings), Role.INPUT), "precision"]  # with these too, a command repeats the job
    train = examples.get("train", [])
    return {
        "task": task.name,
        "metric": task.metrics[0],
        "train_rows": len(train),
        "dev_rows": sum(example.label is not None for example in examples["dev"]),
        "seen_rows": {},
        "checkpoint": values["ckpt"],
        "model": {"hash": model_hash} | {name: values[name] for name in MODEL_FLAGS},
        "settings": {name: values[name] for name in names if name not in MODEL_FLAGS},
        "data": digest(task.classes, train, examples["dev"]),
        "splits": {split: digest(examples[split]) for split in examples if split != "train"},
        "code": identity.code_of("fine-tuning"),
        "typed": stored_flags,
        "other_flags": {name: flags[name] for name in others if name in flags and name not in ("task", "ckpt")},
        "metrics": list(task.metrics),
        "trivial": {},
    }


def identity_of(job: Record, splits: Collection[str] = ()) -> Identity:
    """That of its training, and of these scored `splits`."""
    settings = job["model"] | job["settings"]
    inputs = {"--ckpt": settings.pop("hash"), "metric": job["metric"], "train or dev set": job["data"]}
    inputs |= {f"{split} set": job["splits"][split] for split in splits if split != "dev"}
    return Identity(settings, inputs, job["code"])


def comparable(job: Record, now: Record) -> Identity:
    """A stored job's identity, beside that of `now`. A split that only one of them has makes no difference."""
    return identity_of(job | {"splits": now["splits"] | job["splits"]}, now["splits"])


def read_seeds(job_folder: Path) -> list[Record]:
    """The finished ones, from the oldest to the latest."""
    paths = sorted(job_folder.glob("seed*/result.json"), key=lambda path: path.stat().st_mtime)
    return [upgrade.result(read_json(path, FORMAT)) for path in paths]


def read_job(job_folder: Path) -> Record:
    return upgrade.job(read_json(job_folder / "job.json", FORMAT), read_seeds(job_folder))


def folder_name(job: Record) -> str:
    return digest({key: job[key] for key in ("model", "settings", *BASIS, "splits", "code")})[:12]


def open_job(out: Path, now: Record, seeds: Sequence[int], allow_edits: bool = False) -> Path:
    """The job's folder. If the same job has begun, that is the one that has most of these seeds."""
    parent = out / now["task"]
    make_folder(parent)
    with lock(out / ".lock"):
        folders = sorted(path.parent for path in parent.glob("*/job.json"))
        folders.sort(key=lambda one: -sum((one / f"seed{seed}").exists() for seed in seeds))
        stored = {folder: read_job(folder) for folder in folders}
        identities = {folder: comparable(job, now) for folder, job in stored.items()}
        folder = place_for(identity_of(now, now["splits"]), identities, parent / folder_name(now), allow_edits)
        splits = stored.get(folder, now)["splits"] | now["splits"]
        make_folder(folder)
        write_json(folder / "job.json", {"format": FORMAT, **now, "used": time.time(), "splits": splits})
    return folder


# One seed.


@contextlib.contextmanager
def working_on(job_folder: Path, seed: int) -> Iterator[Path]:
    """The seed's folder. Another process that works there is waited for. A stop says if the training is saved."""
    seed_folder = job_folder / f"seed{seed}"
    make_folder(seed_folder)
    with lock(seed_folder / ".lock"):
        try:
            with catching(*STOP_SIGNALS, at_once=True):
                yield seed_folder
        except (KeyboardInterrupt, UserError) as error:
            if isinstance(error, Diverged) or not (seed_folder / RESUME_FILE).exists():
                raise
            raise UserError(f"{str(error) or 'stopped'}. Its training is saved, so the same command resumes") from None


def needs_running(seed_folder: Path, now: Record, further_files: Sequence[str]) -> bool:
    """Unless the seed has its scores, its predictions for all splits, and those files. It says what it reuses."""
    title = f"{now['task']}, seed {seed_folder.name.removeprefix('seed')}"
    names = ["result.json", *(f"{split}.jsonl" for split in now["splits"]), *further_files]
    has_all = all((seed_folder / name).exists() for name in names)
    if has_all and now["splits"].items() <= read_json(seed_folder / "result.json")["splits"].items():
        print(f"{title}: finished before")
        return False
    if reason := reuse_training(seed_folder, now):
        print(f"{title}: {reason}")
    return True


def reuse_training(seed_folder: Path, now: Record) -> str | None:
    """Let the seed go on from stored weights of the same training, if there are any.

    Returns what was reused, or why this seed's earlier work does not serve. None if it has no earlier work.
    """
    folders = sorted(seed_folder.parents[1].glob(f"*/{seed_folder.name}"))
    jobs = {one: read_job(one.parent) for one in folders if any(one.glob("res*"))}  # result.json or resume.pt
    if not jobs or (seed_folder / RESUME_FILE).exists():
        return None
    for folder in [one for one in jobs if not differences(identity_of(jobs[one]), identity_of(now))]:
        if (folder / RESUME_FILE).exists():
            checkpoint.write_tensors(seed_folder / RESUME_FILE, checkpoint.read_tensors(folder / RESUME_FILE))
            return f"going on from {folder}, whose training is the same"
        if (folder / "best.pt").exists() and now.get("kind") != "score":  # whose best.pt is in the user's units
            history = read_json(folder / "result.json")["history"]
            weights = checkpoint.read(folder / "best.pt").weights
            checkpoint.write_tensors(seed_folder / RESUME_FILE, {"history": history, "best_weights": weights})
            return f"predicting anew with {folder / 'best.pt'}"
    changes = {one: differences(comparable(jobs[one], now), identity_of(now, now["splits"])) for one in jobs}
    closest = min(jobs, key=lambda one: len(changes[one]))
    if changes[closest]:
        return f"run again, as it differs from {closest}: {', '.join(changes[closest])}"
    return f"run again, as {closest} lacks a file that is asked for"


def best_of(seed_folder: Path) -> Any:
    """A finished seed's best dev score, or None if dev could not be scored."""
    return read_json(seed_folder / "result.json")["best"]


def score_name(split: str, metric: str) -> str:
    return metric if split == "dev" else f"{split.removeprefix('dev_')}_{metric}"


def write_result(
    seed_folder: Path,
    now: Record,
    seed: int,
    by_split: dict[str, dict[str, float]],
    history: Sequence[tuple[int, float]],
    hardware: str,
) -> None:
    """Call last, since result.json says that the seed is finished."""
    scores = {score_name(split, metric): score for split in by_split for metric, score in by_split[split].items()}
    best = scores.get(now["metric"])
    result = {
        "format": FORMAT,
        "seed": seed,
        "best": best,
        "last": history[-1][1] if history and best is not None else best,
        "scores": scores,
        "history": history,
        "splits": now["splits"],
        "hardware": hardware,
        "code": now["code"],
    }
    write_json(seed_folder / "result.json", result)
    (seed_folder / RESUME_FILE).unlink(missing_ok=True)


# All jobs together.


def finished_seeds(job_folder: Path) -> list[Record]:
    """In their order. One that was scored on another test set than the job's does not count."""
    splits = read_job(job_folder)["splits"]
    seeds = [seed for seed in read_seeds(job_folder) if seed["splits"].items() <= splits.items()]
    return sorted(seeds, key=lambda seed: seed["seed"])


def deviation(scores: Sequence[float]) -> float | None:
    return statistics.stdev(scores) if len(scores) > 1 else None


def summarise(job_folder: Path, seeds: Collection[int] | None = None) -> Record:
    """A job's record with those of its `seeds` that are finished, by default all, and their mean."""
    job = read_job(job_folder)
    runs = [run for run in finished_seeds(job_folder) if seeds is None or run["seed"] in seeds]
    scores = [run["best"] for run in runs if run["best"] is not None]
    for stored in (job, *runs):
        del stored["format"]
    summary = {"metric": job["metric"], "mean": statistics.fmean(scores) if scores else None, "std": deviation(scores)}
    if tested := [run["scores"][name] for run in runs if (name := f"test_{job['metric']}") in run["scores"]]:
        summary |= {"test_mean": statistics.fmean(tested), "test_std": deviation(tested)}
    return {**summary, **job, "folder": f"{job['task']}/{job_folder.name}", "runs": runs}


def merge(out: Path, glue: Collection[str]) -> Record:
    """Write results.json. `tasks` has the latest job of each task for the latest model, and `others` the rest."""
    with lock(out / ".lock"):
        jobs = [summarise(path.parent) for path in out.glob("*/*/job.json")]
        jobs = sorted((job for job in jobs if job["runs"]), key=lambda job: -job.pop("used"))
        merged: Record = {"format": FORMAT, "model": jobs[0]["model"] if jobs else None, "tasks": {}}
        for job in jobs:
            if job["model"] == merged["model"] and job["task"] not in merged["tasks"]:
                merged["tasks"][job["task"]] = job
            else:
                merged.setdefault("others", []).append(job)
        if average := glue_average(merged["tasks"], glue):
            merged["glue_average"] = average
        write_json(out / "results.json", merged)
    return merged


def read_merged(out: Path) -> list[Record]:
    """The jobs of a results.json, with each task's latest first."""
    merged = read_json(out / "results.json", FORMAT)
    jobs = [*merged["tasks"].values(), *merged.get("others", [])]
    jobs = [job | {"runs": [upgrade.result(run) for run in job["runs"]]} for job in jobs]
    return [upgrade.job(job, job["runs"]) for job in jobs]


def unlike(jobs: Sequence[Record]) -> str | None:
    """What keeps the jobs of several tasks from being averaged. Settings that no flag gave may follow the task."""
    first, *others = jobs
    for job in others:
        has_same_flags = "typed" in job and job["typed"] == first.get("typed")
        was, now = (Identity({} if has_same_flags else one["settings"], {}, one["code"]) for one in (first, job))
        if changes := differences(was, now):
            return f"beside {first['task']}, {job['task']} has {', '.join(changes)}"
    return None


def glue_average(tasks: dict[str, Record], glue: Collection[str]) -> Record | None:
    """The mean of the eight means, if their settings are alike. Its deviation is over the seeds that all eight have."""
    if not all(task in tasks and tasks[task]["mean"] is not None for task in glue):
        return None
    if unlike([tasks[task] for task in glue]):
        return None
    by_seed = [{run["seed"]: run["best"] for run in tasks[task]["runs"]} for task in glue]
    seeds = set(by_seed[0]).intersection(*by_seed)
    averages = [statistics.fmean(scores[seed] for scores in by_seed) for seed in seeds]
    return {"mean": statistics.fmean(tasks[task]["mean"] for task in glue), "std": deviation(averages)}
