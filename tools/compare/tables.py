"""A study's tables, as lines of cells: the paper's Table 1, the gains from pretraining, every pair, and every seed."""

import csv
import itertools
import re
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from finetune import GLUE, OTHERS
from support.cli import show_duration
from support.finetuning.results import deviation
from tools.compare import evidence
from tools.compare.intervals import lead
from tools.compare.study import Row, scores
from tools.compare.verdict import NOT_TOLD_APART, Columns, ranked, standing
from tools.probe.treebank import PROBES

ABOUT = ["Seeds", "Steps", "Tokens", "Time", "Ended by", "Hardware"]


def columns_of(rows: Sequence[Row]) -> Columns:
    present = {task for row in rows for jobs in row.jobs for task in jobs}
    glue = [task for task in GLUE if task.name in present]
    columns = {task.title: [task.name] for task in glue}
    if len(glue) > 1:
        columns["GLUE Avg." if glue == GLUE else f"Mean of {len(glue)}"] = [task.name for task in glue]
    columns |= {task.title: [task.name] for task in OTHERS if task.name in present}
    return columns | {title: [probe] for probe, title in PROBES.items() if probe in present}


def headlines(columns: Columns) -> Columns:
    """Without the columns that another one averages."""
    averaged = {task for tasks in columns.values() if len(tasks) > 1 for task in tasks}
    return {heading: tasks for heading, tasks in columns.items() if len(tasks) > 1 or tasks[0] not in averaged}


def about(row: Row) -> list[str]:
    counts = sorted({len(job["runs"]) for jobs in row.jobs for task, job in jobs.items() if task not in PROBES})
    tuning = f"{counts[0]}-{counts[-1]}" if len(counts) > 1 else "".join(map(str, counts))
    if not row.runs:
        return [tuning or str(len(row.jobs)), "", "", "", "", ""]
    finals = [run.final.reached for run in row.runs]
    return [
        f"{len(finals)} x {tuning}" if tuning else str(len(finals)),
        f"{statistics.fmean(final.step for final in finals):,.0f}",
        f"{statistics.fmean(final.tokens for final in finals):,.0f}",
        show_duration(statistics.fmean(final.seconds for final in finals)),
        " and ".join(sorted({run.ended_by for run in row.runs})),
        "; ".join(sorted({final.hardware for final in finals})),
    ]


def column(rows: Sequence[Row], tasks: Sequence[str]) -> list[str]:
    """For each row: its mean, its deviation and its mark."""
    standings = {size: standing(rows, size, tasks) for size in {row.size for row in rows}}
    cells = []
    for row in rows:
        words = []
        if (own := scores(row.jobs, tasks)) and (found := standings[row.size]):
            spread = deviation(own)
            words = [f"{statistics.fmean(own):z.1f}", "" if spread is None else f"({spread:.1f})", found.mark(row)]
        cells.append(" ".join(filter(None, words)))
    return cells


def floors(rows: Sequence[Row], columns: Columns) -> list[list[str]]:
    """The lines for what needs no model."""
    by_column = [evidence.floors(rows, tasks) for tasks in columns.values()]
    names = dict.fromkeys(name for found in by_column for name in found)
    return [["", name, *(f"{found[name]:z.1f}" if name in found else "" for found in by_column)] for name in names]


def gain(row: Row, control: Row, tasks: Sequence[str]) -> str:
    own = evidence.replicates(row, tasks)
    untrained = evidence.replicates(control, tasks)
    if not len(own) or not len(untrained):
        return ""
    found = lead(own, untrained)
    if not found.is_clear:
        return f"{found.points:+z.1f} {NOT_TOLD_APART}"
    return f"{found.points:+z.1f} ?" if len(own) == 1 or len(untrained) == 1 else f"{found.points:+z.1f}"


def gains(rows: Sequence[Row], columns: Columns) -> list[list[str]]:
    """Each pretrained row's lead over the same encoder with no pretraining; no lines if there is no such pair."""
    controls = {(row.size, row.arch): row for row in rows if not row.runs}
    lines = []
    for row in rows:
        if row.runs and (control := controls.get((row.size, row.arch))):
            leads = [gain(row, control, tasks) for tasks in columns.values()]
            lines.append([row.size, row.name, *leads])
    return [["Size", "Pretraining", *columns], *lines] if lines else []


def published(row: Row, columns: Columns) -> list[str] | None:
    """The scores in Table 1 of Yamaguchi et al. (2021) for this row, if the paper has it."""
    with open(Path(__file__).with_name("table1.csv"), newline="") as file:
        table = {(line["size"], line["objective"]): line for line in csv.DictReader(file)}
    if row.is_the_papers:
        line = table.get((row.size, row.runs[0].settings["objective"]))
    else:
        line = table["base", "upper bound"] if row.name == "google-bert/bert-base-uncased" else None
    return None if line is None else [line.get(heading, "") for heading in columns]


def table(rows: Sequence[Row], columns: Columns) -> list[list[str]]:
    lines = [["Size", "Pretraining", *columns, *ABOUT]]
    blank = ["" for _ in ABOUT]
    for row, *cells in zip(rows, *(column(rows, tasks) for tasks in columns.values()), strict=True):
        lines.append([row.size, row.name, *cells, *about(row)])
        if any(other.is_the_papers for other in rows) and (theirs := published(row, columns)):
            lines.append([row.size, f"{row.name}, as published", *theirs, *blank])
    return lines + [[*line, *blank] for line in floors(rows, columns)]


def unrounded(rows: Sequence[Row], columns: Columns) -> list[list[Any]]:
    """The table with the mean and the deviation in columns of their own."""
    lines: list[list[Any]] = [
        ["Size", "Pretraining", *(name + end for name in columns for end in ("", " std")), *ABOUT]
    ]
    for row in rows:
        values = [scores(row.jobs, tasks) for tasks in columns.values()]
        numbers = [number for own in values for number in (statistics.fmean(own) if own else None, deviation(own))]
        lines.append([row.size, row.name, *numbers, *(re.sub(r"(?<=\d),(?=\d)", "", fact) for fact in about(row))])
    return lines


def every_pair(rows: Sequence[Row], columns: Columns) -> list[list[Any]]:
    """In each column, the lead of each row over each one below it, with its 95% interval."""
    lines: list[list[Any]] = [["Score", "Size", "Pretraining", "Other size", "Other", "Lead", "Low", "High"]]
    for heading, tasks in columns.items():
        for (row, own), (other, theirs) in itertools.combinations(ranked(rows, tasks), 2):
            points, margin = lead(own, theirs)
            numbers = [round(number, 2) for number in (points, points - margin, points + margin)]
            lines.append([heading, row.size, row.name, other.size, other.name, *numbers])
    return lines


def every_seed(rows: Sequence[Row]) -> list[list[Any]]:
    """The scores behind the table, each with the last dev score beside the best."""
    lines: list[list[Any]] = [["Size", "Pretraining", "Pretraining seed", "Task", "Seed", "Best", "Last"]]
    for row in rows:
        for jobs, seed in zip(
            row.jobs, [run.settings["seed"] for run in row.runs] or [None for _ in row.jobs], strict=True
        ):
            for task, job in sorted(jobs.items()):
                lines += [
                    [row.size, row.name, seed, task, run["seed"], run["best"], run["last"]] for run in job["runs"]
                ]
    return lines
