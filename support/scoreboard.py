"""The table that finetune.py ends with: each task's score beside a trivial predictor's, and what to doubt."""

import statistics
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from support import results
from support.files import Record

HEADER = ["task", "score", "mean (std)", "trivial", "seeds", "train rows", "scored rows", "other scores"]


def show(out: Path, job_folders: Sequence[Path], glue: Collection[str]) -> None:
    jobs = [results.summarise(folder) for folder in job_folders]
    if not any(job["trivial"] for job in jobs):  # there are no labels, so only predictions were made
        return
    table = [HEADER, *map(line_of, jobs)]
    remarks = [remark for job in jobs for remark in [*about_seen_rows(job), doubt_about(job)] if remark]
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
    return "test" if job["task"] in ("custom", "squad") and scores_of(job, "test")[job["metric"]] else "dev"


def scores_of(job: Record, split: str) -> dict[str, list[float]]:
    """By metric, those of the seeds that were scored on that split."""
    by_seed = [run["scores"] for run in job["runs"]]
    metrics = [*job["metrics"], job["metric"] + results.ALL_ROWS]
    names = {metric: results.score_name(split, metric) for metric in metrics}
    return {metric: [scores[name] for scores in by_seed if name in scores] for metric, name in names.items()}


def line_of(job: Record) -> list[str]:
    split = first_split(job)
    others = {f"{one}_{metric}": scores for one in job["trivial"] for metric, scores in scores_of(job, one).items()}
    ours = others.pop(f"{split}_{job['metric']}", [])
    if not job["model"]["eval_only"] and job["mean"] is not None:
        others[f"last dev_{job['metric']}"] = [run["last"] for run in job["runs"]]
    beside = ", ".join(show_beside(name, scores, len(job["runs"])) for name, scores in others.items() if scores)
    if not ours:
        return [job["task"], "no new texts" if job["trivial"] else "no labels", "", "", "", "", "", beside]
    headline = with_deviation(statistics.fmean(ours), results.deviation(ours))
    trivial = job["trivial"][split]
    counts = [f"{count:,}" for count in (len(ours), job["train_rows"], trivial["rows"])]
    return [job["task"], f"{split} {job['metric']}", headline, f"{trivial['score']:.2f}", *counts, beside]


def about_seen_rows(job: Record) -> Iterator[str]:
    """For each split of one's own, which rows its score is over."""
    for split, seen in job["seen_rows"].items():
        if split not in job["trivial"]:
            continue
        title = f"{job['task']}, {split}"
        scores = scores_of(job, split)
        if not seen:
            yield f"{title}: no text is in training, so all rows are scored."
        elif scores[job["metric"]]:
            new = job["trivial"][split]["rows"]
            over_all = statistics.fmean(scores[job["metric"] + results.ALL_ROWS])
            yield (
                f"{title}: the score is over the {new:,} rows whose text is not in training. "
                f"Over all {new + seen:,} rows it is {over_all:.2f}."
            )
        else:
            yield f"{title}: all {seen:,} rows have a text that is in training, so they say nothing about new texts."


def doubt_about(job: Record) -> str | None:
    split = first_split(job)
    if not (scores := scores_of(job, split)[job["metric"]]):
        return None
    trivial = job["trivial"][split]
    lead = statistics.fmean(scores) - trivial["score"]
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
