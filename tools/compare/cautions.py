"""Why a study's rows may not be comparable: with each other, with published scores, or with today's code."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from extras.systems import parts
from support import code
from support.pretraining.run import CORPUS
from tools.compare.study import Row, scores
from tools.compare.verdict import listed, named
from tools.probe.treebank import PROBES

STEADY = 1.2  # the most that a run's speed may differ between days without a caution


def other_code(rows: Sequence[Row]) -> list[str]:
    """Which rows came from other code than is here now, and how to redo them."""
    stale: dict[str, list[tuple[Row, Path]]] = {"pretrained": [], "fine-tuned or probed": []}
    unchecked = []
    for row in rows:
        for run in row.runs:
            if run.is_from_other_code:
                stale["pretrained"].append((row, run.folder))
            elif run.is_from_other_code is None:
                unchecked.append(run.objective)
        for jobs in [*row.jobs, *(day.jobs for run in row.runs for day in run.days.values())]:
            for task, job in jobs.items():
                todays = code.of("probe" if task in PROBES else "fine-tuning")
                is_redone_with_its_run = any(folder in job["path"].parents for _, folder in stale["pretrained"])
                if not is_redone_with_its_run and any(one.get("code") != todays for one in job["runs"]):
                    stale["fine-tuned or probed"].append((row, job["path"]))

    found = []
    for what, cases in stale.items():
        if cases:
            names = listed(list(dict.fromkeys(named(row) for row, _ in cases)))
            paths = ", ".join(dict.fromkeys(str(path) for _, path in cases))
            found.append(
                f"**Old scores:** {names} came from other code than is here now, when {what}. To redo them, use "
                f"another `--out`, or move these out of the study and repeat its command: {paths}"
            )
    for objective in dict.fromkeys(unchecked):
        found.append(f"The file of `{objective}` was not found from here, so it may have changed since it was trained.")
    return found


def is_capped(job: dict[str, Any]) -> bool:
    return job["train_rows"] == job["settings"]["max_train"] or job["dev_rows"] == job["settings"]["max_eval"]


def cautions(rows: Sequence[Row]) -> list[str]:
    runs = [run for row in rows for run in row.runs]
    records = [record for run in runs for record in run.records]
    everything = [job for row in rows for by_task in row.jobs for job in by_task.values()]
    jobs = [job for job in everything if job["task"] not in PROBES]
    budget = ("days", "day_length", "epochs", "steps")
    kinds = {
        "code": [record["code"] for run in runs if not parts.files(run.objective) for record in run.records],
        "corpora": [record["inputs"][CORPUS] for record in records],
        "hardware": [record["hardware"] for record in records],
        "pooling": [job["model"]["pooling"] for job in jobs],
        "the probes' data": [job["data"] for job in everything if job["task"] in PROBES],
    }
    for size in dict.fromkeys(row.size for row in rows):
        own = [run.settings for run in runs if run.settings["size"] == size]
        kinds[f"budgets at size {size}"] = [json.dumps([settings[key] for key in budget]) for settings in own]
    for task in dict.fromkeys(job["task"] for job in jobs):
        same_task = [job for job in jobs if job["task"] == task]
        kinds[f"fine-tuning settings or data for {task}"] = [json.dumps([j["settings"], j["data"]]) for j in same_task]
    found = [f"Not comparable: the rows differ in {kind}." for kind, values in kinds.items() if len(set(values)) > 1]

    if capped := sorted({job["task"] for job in jobs if is_capped(job)}):
        found.append(f"Not comparable with published scores: the data of {', '.join(capped)} was capped.")
    if any(run.config["rehearsal"] for run in runs):
        found.append("Some runs are rehearsals on the built-in sample.")
    if len({run.ended_by for run in runs}) > 1:
        found.append("Different limits ended the runs, so they had neither equal time nor equal steps.")
    if (drift := max((run.drift for run in runs if run.ended_by == "time"), default=1)) > STEADY:
        found.append(
            f"The machine was not steady: one run went {drift:.1f} times as fast on one day as on another. "
            "Equal time is then unequal compute, unless the runs took short turns (`--turns`)."
        )
    if any(len(scores(row.jobs, [task])) == 1 for row in rows for task in {job["task"] for job in jobs}):
        found.append("Some scores rest on one fine-tuning seed, so their spread is unknown.")
    if any(run.settings.get("continue_from") for run in runs):
        found.append("For a continued run, steps, tokens and time are those of its extra budget alone.")
    return found
