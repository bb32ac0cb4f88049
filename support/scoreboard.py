"""The table that finetune.py ends with: each task's score beside a trivial predictor's, and what to doubt."""

import statistics
from collections.abc import Collection, Sequence
from pathlib import Path

from support import results
from support.files import Record

HEADER = ["task", "score", "mean (std)", "trivial", "seeds", "train rows", "scored rows", "other scores"]


def show(out: Path, job_folders: Sequence[Path], glue: Collection[str]) -> None:
    jobs = [results.summarise(folder) for folder in job_folders]
    if not any(job["trivial"] for job in jobs):  # there are no labels, so only predictions were made
        return
    table = [HEADER, *map(line_of, jobs)]
    remarks = [doubt for job in jobs if (doubt := doubt_about(job))]
    merged = results.merge(out, glue)
    if merged["tasks"].keys() >= set(glue) and any(job["task"] in glue for job in jobs):
        if average := merged.get("glue_average"):
            table.append(["GLUE", "average", with_deviation(average["mean"], average["std"]), "", "", "", "", ""])
        elif unlike := results.unlike([merged["tasks"][task] for task in glue]):
            remarks.append(f"There is no GLUE average, as the tasks' settings differ: {unlike}.")

    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    print("", *("  ".join(map(str.ljust, line, widths)).rstrip() for line in table), "", sep="\n")
    if not jobs[0]["model"]["eval_only"]:
        print("Each seed counts with the weights that scored best on dev.")
    if names := dict.fromkeys(trivial["name"] for job in jobs for trivial in job["trivial"].values()):
        print(f"Trivial is the score of {' or of '.join(names)}.")
    print(f"All scores are in {out / 'results.json'}.", *remarks, sep="\n")


def first_split(job: Record) -> str:
    """The paper reports dev scores. They flatter a model, so a test set of one's own comes first."""
    return "test" if job["task"] in ("custom", "squad") and "test" in job["trivial"] else "dev"


def scores_of(job: Record, split: str) -> dict[str, list[float]]:
    """By metric, those of the seeds that were scored on that split."""
    by_seed = [run["scores"] for run in job["runs"]]
    names = {metric: results.score_name(split, metric) for metric in job["metrics"]}
    return {metric: [scores[name] for scores in by_seed if name in scores] for metric, name in names.items()}


def line_of(job: Record) -> list[str]:
    split = first_split(job)
    if split not in job["trivial"]:
        return [job["task"], "no labels", "", "", "", "", "", ""]
    others = {f"{one}_{metric}": scores for one in job["trivial"] for metric, scores in scores_of(job, one).items()}
    ours = others.pop(f"{split}_{job['metric']}")
    if not job["model"]["eval_only"]:
        others[f"last dev_{job['metric']}"] = [run["last"] for run in job["runs"]]
    beside = ", ".join(show_beside(name, scores, len(job["runs"])) for name, scores in others.items() if scores)
    headline = with_deviation(statistics.fmean(ours), results.deviation(ours))
    trivial = job["trivial"][split]
    counts = [f"{count:,}" for count in (len(ours), job["train_rows"], trivial["rows"])]
    return [job["task"], f"{split} {job['metric']}", headline, f"{trivial['score']:.2f}", *counts, beside]


def doubt_about(job: Record) -> str | None:
    split = first_split(job)
    if not (trivial := job["trivial"].get(split)):
        return None
    lead = statistics.fmean(scores_of(job, split)[job["metric"]]) - trivial["score"]
    if lead > trivial["margin"]:
        return None
    verdict = "no better" if lead < 1e-9 else "not clearly better"
    return f"{job['task']}: the model is {verdict} than {trivial['name']}, which scores {trivial['score']:.2f}."


def with_deviation(mean: float, deviation: float | None) -> str:
    return f"{mean:.2f}" if deviation is None else f"{mean:.2f} ({deviation:.2f})"


def show_beside(name: str, scores: Sequence[float], seeds: int) -> str:
    mean = statistics.fmean(scores)
    shown = f"{mean:.2g}" if 0 < abs(mean) < 0.1 else f"{mean:.2f}"  # an error in the user's units may be tiny
    return f"{name} {shown}" + (f" ({len(scores)} of the seeds)" if len(scores) < seeds else "")
