"""A study's report: the paper's Table 1 as Markdown, CSV and LaTeX, with what a reader needs to trust it."""

import csv
import importlib.util
import io
import json
import re
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from support.benchmarks import LAYOUTS
from support.cli import UserError, note, show_duration
from support.files import make_folder, write_text
from support.results import GLUE, deviation
from tools import _figures as figures
from tools import _pareto as pareto
from tools._study import Row, gather, scores

ORDER = ("mnli", "qnli", "qqp", "rte", "sst2", "mrpc", "cola", "stsb")  # the paper's
ABOUT = ["Seeds", "Steps", "Tokens", "Time", "Ended by", "Hardware"]
STEADY = 1.2  # the most that a run's speed may differ between days without a caution
LEGEND = (
    "Best dev scores: the mean (and standard deviation) over all seeds, which are counted as pretraining x "
    "fine-tuning. `*` is the best of its size. `~` is within the seeds' spread of the best: the gap is no larger "
    "than the deviation of either."
)
GAINS_LEGEND = (
    "Points above the same size and architecture with no pretraining. `~` is within the seeds' spread of that, and "
    "`?` rests on one seed."
)
Columns = dict[str, list[str]]  # a heading, and the tasks that it averages


def columns_of(rows: Sequence[Row]) -> Columns:
    present = {task for row in rows for jobs in row.jobs for task in jobs}
    glue = [task for task in ORDER if task in present]
    columns = {LAYOUTS[task].folder: [task] for task in glue}
    if len(glue) > 1:
        columns["GLUE Avg." if len(glue) == len(GLUE) else f"Mean of {len(glue)}"] = glue
    return columns | {name: [task] for name, task in {"SQuAD": "squad", "Custom": "custom"}.items() if task in present}


def about(row: Row) -> list[str]:
    counts = sorted({len(job["runs"]) for jobs in row.jobs for job in jobs.values()}) or [0]
    tuning = "-".join(map(str, dict.fromkeys([counts[0], counts[-1]])))
    finals = [run.final for run in row.runs if run.final]
    if not finals:
        return [tuning, *[""] * 5]
    steps, tokens, seconds = (statistics.fmean(final[key] for final in finals) for key in ("step", "tokens", "seconds"))
    ended, hardware = sorted({run.ended_by for run in row.runs}), sorted({final["hardware"] for final in finals})
    totals = [f"{steps:,.0f}", f"{tokens:,.0f}", show_duration(seconds)]
    return [f"{len(finals)} x {tuning}", *totals, " and ".join(ended), "; ".join(hardware)]


def is_within_spread(one: Sequence[float], other: Sequence[float]) -> bool:
    """Whether the gap between the means is no larger than the deviation of either."""
    return abs(statistics.fmean(one) - statistics.fmean(other)) <= max(deviation(one) or 0, deviation(other) or 0)


def cell(row: Row, tasks: Sequence[str], rows: Sequence[Row]) -> str:
    """Mean (deviation), with * on the best of its size, and ~ if it is within the spread of that."""
    own = scores(row.jobs, tasks)
    if not own:
        return ""
    rivals = [values for other in rows if other.size == row.size and (values := scores(other.jobs, tasks))]
    best, mean, spread = max(rivals, key=statistics.fmean), statistics.fmean(own), deviation(own)
    mark = " *" if mean == statistics.fmean(best) else " ~" * is_within_spread(own, best)
    return f"{mean:.1f}" + ("" if spread is None else f" ({spread:.1f})") + mark * (len(rivals) > 1)


def gains(rows: Sequence[Row], columns: Columns) -> list[list[str]]:
    """Each pretrained row's lead over the same encoder with no pretraining; no lines if there is no such pair."""

    def gain(own: Sequence[float], untrained: Sequence[float]) -> str:
        if not own or not untrained:
            return ""
        mark = " ?" if min(len(own), len(untrained)) == 1 else " ~" * is_within_spread(own, untrained)
        return f"{statistics.fmean(own) - statistics.fmean(untrained):+z.1f}{mark}"

    controls = {(row.size, row.arch): row for row in rows if not row.runs}
    lines = [
        [
            row.size,
            row.name,
            *(gain(scores(row.jobs, tasks), scores(control.jobs, tasks)) for tasks in columns.values()),
        ]
        for row in rows
        if row.runs and (control := controls.get((row.size, row.arch)))
    ]
    return [["Size", "Pretraining", *columns], *lines] if lines else []


def published(row: Row, columns: Columns) -> list[str] | None:
    """The scores in Table 1 of Yamaguchi et al. (2021) for this row, if the paper has it."""
    with open(Path(__file__).with_name("table1.csv"), newline="") as file:
        table = {(line["size"], line["objective"]): line for line in csv.DictReader(file)}
    if row.is_the_papers:
        line = table.get((row.size, row.runs[0].config["settings"]["objective"]))
    else:
        line = table["base", "upper bound"] if row.name == "google-bert/bert-base-uncased" else None
    return None if line is None else [line.get(heading, "") for heading in columns]


def table(rows: Sequence[Row], columns: Columns) -> list[list[str]]:
    lines = [["Size", "Pretraining", *columns, *ABOUT]]
    for row in rows:
        lines.append([row.size, row.name, *(cell(row, tasks, rows) for tasks in columns.values()), *about(row)])
        if any(other.is_the_papers for other in rows) and (theirs := published(row, columns)):
            lines.append([row.size, f"{row.name}, as published", *theirs, *[""] * len(ABOUT)])
    return lines


def is_capped(job: dict[str, Any]) -> bool:
    return job["train_rows"] == job["settings"]["max_train"] or job["dev_rows"] == job["settings"]["max_eval"]


def cautions(rows: Sequence[Row]) -> list[str]:
    """Why the rows may not be comparable, with each other or with published scores."""
    runs = [run for row in rows for run in row.runs]
    records = [record for run in runs for record in (run.config, *run.days.values())]
    jobs = [job for row in rows for by_task in row.jobs for job in by_task.values()]
    budget = ("days", "day_length", "epochs", "steps")
    kinds = {
        "code (model.py or objectives.py)": [record["code"] for record in records],
        "corpora": [record["inputs"]["corpus (--data)"] for record in records],
        "hardware": [record["hardware"] for record in records],
        "pooling": [job["model"]["pooling"] for job in jobs],
    }
    for size in dict.fromkeys(row.size for row in rows):
        own = [run.config["settings"] for run in runs if run.config["settings"]["size"] == size]
        kinds[f"budgets at size {size}"] = [json.dumps([settings[key] for key in budget]) for settings in own]
    for task in dict.fromkeys(job["task"] for job in jobs):
        same_task = [job for job in jobs if job["task"] == task]
        kinds[f"fine-tuning settings or data for {task}"] = [json.dumps([j["settings"], j["data"]]) for j in same_task]
    found = [f"Not comparable: the rows differ in {kind}." for kind, values in kinds.items() if len(set(values)) > 1]

    if capped := sorted({job["task"] for job in jobs if is_capped(job)}):
        found.append(f"Not comparable with published scores: the data of {', '.join(capped)} was capped.")
    if any(record["rehearsal"] for record in records):
        found.append("Some runs are rehearsals on the built-in sample.")
    if len({run.ended_by for run in runs}) > 1:
        found.append("Different limits ended the runs, so they had neither equal time nor equal steps.")
    if (drift := max((run.drift for run in runs if run.ended_by == "time"), default=1)) > STEADY:
        found.append(
            f"The machine was not steady: one run went {drift:.1f} times as fast on one day as on another. "
            "Equal time is then unequal compute, unless the runs took short turns (`--turns`)."
        )
    if any(len(job["runs"]) == 1 for job in jobs):
        found.append("Some scores rest on one fine-tuning seed, so their spread is unknown.")
    if any(len(row.runs) == 1 for row in rows):
        found.append("With one pretraining seed, a row's deviation leaves out the luck of its pretraining.")
    return found


def as_markdown(lines: Sequence[Sequence[str]]) -> str:
    header, *body = (
        [re.sub(r"([\\|<\[`*~]|\b_|_\b)", r"\\\1", text) for text in line[:2]] + list(line[2:]) for line in lines
    )
    return "".join(f"| {' | '.join(line)} |\n" for line in [header, ["---"] * len(header), *body])


def as_latex(lines: Sequence[Sequence[str]]) -> str:
    special = {"\\": r"\textbackslash{}", "~": r"$\sim$", "^": r"\^{}", "<": "$<$", ">": "$>$", "|": "$|$"}
    escapes = str.maketrans(special | {character: "\\" + character for character in "&%$#_{}"})
    header, *body = (
        " & ".join(text.translate(escapes).replace("--", "-{}-") for text in line) + r" \\" for line in lines
    )
    start = rf"\begin{{tabular}}{{ll{'r' * (len(lines[0]) - 2)}}}"
    return "\n".join([start, r"\hline", header, r"\hline", *body, r"\hline", r"\end{tabular}", ""])


def as_csv(lines: Sequence[Sequence[Any]]) -> str:
    text = io.StringIO()
    guarded = ([size, "'" * name.startswith(("=", "+", "-", "@")) + name, *rest] for size, name, *rest in lines)
    csv.writer(text, lineterminator="\n").writerows(guarded)  # or a spreadsheet would run such a name
    return text.getvalue()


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


def every_seed(rows: Sequence[Row]) -> list[list[Any]]:
    """The scores behind the table, each with the last dev score beside the best."""
    lines: list[list[Any]] = [["Size", "Pretraining", "Pretraining seed", "Task", "Seed", "Best", "Last"]]
    for row in rows:
        for jobs, seed in zip(row.jobs, [run.config["settings"]["seed"] for run in row.runs] or [None], strict=True):
            for task, job in sorted(jobs.items()):
                lines += [
                    [row.size, row.name, seed, task, run["seed"], run["best"], run["last"]] for run in job["runs"]
                ]
    return lines


def write(out: Path, folders: Sequence[Path]) -> str:
    """Write the report's files into `out`, and return its text."""
    rows, left_out = gather(folders)
    if not rows:
        raise UserError(f"no finished run under {out / 'runs'}; name run folders with --runs")
    make_folder(out)
    columns = columns_of(rows)
    lines = table(rows, columns)
    write_text(out / "table1.csv", as_csv(unrounded(rows, columns)))
    write_text(out / "seeds.csv", as_csv(every_seed(rows)))
    write_text(out / "table1.tex", as_latex(lines))

    pictures = figures.draw(out, rows, columns) if importlib.util.find_spec("matplotlib") else []
    if not importlib.util.find_spec("matplotlib"):
        note("the figures need an extra: pip install matplotlib, then repeat with --report-only")
    notes = "\n".join(f"- {line}" for line in [*cautions(rows), *left_out])
    overall = [heading for heading in columns if len(columns[heading]) > 1] or list(columns)
    sizes, caption = pareto.table(rows, overall[0], columns[overall[0]]) if overall else ([], "")
    by_size = f"## Sizes\n\n{as_markdown(sizes)}\n{caption}" if sizes else ""
    leads = gains(rows, columns)
    bought = f"## Gain from pretraining\n\n{as_markdown(leads)}\n{GAINS_LEGEND}" if leads else ""
    images = "\n".join(f"![{name}]({name})" for name in pictures)
    text = "\n\n".join(filter(None, ["# Results", as_markdown(lines).rstrip(), LEGEND, notes, bought, by_size]))
    write_text(out / "report.md", f"{text}\n\n{images}\n")
    return f"\n{text}\n\nIn {out}: {', '.join(['report.md', 'table1.csv', 'table1.tex', 'seeds.csv', *pictures])}"
