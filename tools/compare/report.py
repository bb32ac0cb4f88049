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

from finetune import GLUE, OTHERS
from support.cli import UserError, note, show_duration
from support.files import make_folder, write_text
from support.finetuning.results import deviation
from tools.compare import figures, pareto
from tools.compare.study import Row, gather, scores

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
    glue = [task for task in GLUE if task.name in present]
    columns = {task.title: [task.name] for task in glue}
    if len(glue) > 1:
        columns["GLUE Avg." if glue == GLUE else f"Mean of {len(glue)}"] = [task.name for task in glue]
    return columns | {task.title: [task.name] for task in OTHERS if task.name in present}


def about(row: Row) -> list[str]:
    counts = {len(job["runs"]) for jobs in row.jobs for job in jobs.values()} or {0}
    tuning = str(min(counts)) if len(counts) == 1 else f"{min(counts)}-{max(counts)}"
    if not row.runs:
        return [tuning, "", "", "", "", ""]
    finals = [run.final.reached for run in row.runs]
    return [
        f"{len(finals)} x {tuning}",
        f"{statistics.fmean(final.step for final in finals):,.0f}",
        f"{statistics.fmean(final.tokens for final in finals):,.0f}",
        show_duration(statistics.fmean(final.seconds for final in finals)),
        " and ".join(sorted({run.ended_by for run in row.runs})),
        "; ".join(sorted({final.hardware for final in finals})),
    ]


def is_within_spread(one: Sequence[float], other: Sequence[float]) -> bool:
    """Whether the gap between the means is no larger than the deviation of either."""
    return abs(statistics.fmean(one) - statistics.fmean(other)) <= max(deviation(one) or 0, deviation(other) or 0)


def cell(row: Row, tasks: Sequence[str], rows: Sequence[Row]) -> str:
    """Mean (deviation), with * on the best of its size, and ~ if it is within the spread of that."""
    own = scores(row.jobs, tasks)
    if not own:
        return ""
    rivals = [values for other in rows if other.size == row.size and (values := scores(other.jobs, tasks))]
    best = max(rivals, key=statistics.fmean)
    text = f"{statistics.fmean(own):.1f}"
    if (spread := deviation(own)) is not None:
        text += f" ({spread:.1f})"
    if len(rivals) == 1:
        return text
    if statistics.fmean(own) == statistics.fmean(best):
        return f"{text} *"
    return f"{text} ~" if is_within_spread(own, best) else text


def gain(own: Sequence[float], untrained: Sequence[float]) -> str:
    if not own or not untrained:
        return ""
    text = f"{statistics.fmean(own) - statistics.fmean(untrained):+z.1f}"
    if len(own) == 1 or len(untrained) == 1:
        return f"{text} ?"
    return f"{text} ~" if is_within_spread(own, untrained) else text


def gains(rows: Sequence[Row], columns: Columns) -> list[list[str]]:
    """Each pretrained row's lead over the same encoder with no pretraining; no lines if there is no such pair."""
    controls = {(row.size, row.arch): row for row in rows if not row.runs}
    lines = []
    for row in rows:
        if row.runs and (control := controls.get((row.size, row.arch))):
            leads = [gain(scores(row.jobs, tasks), scores(control.jobs, tasks)) for tasks in columns.values()]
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
    for row in rows:
        lines.append([row.size, row.name, *(cell(row, tasks, rows) for tasks in columns.values()), *about(row)])
        if any(other.is_the_papers for other in rows) and (theirs := published(row, columns)):
            lines.append([row.size, f"{row.name}, as published", *theirs, *("" for _ in ABOUT)])
    return lines


def is_capped(job: dict[str, Any]) -> bool:
    return job["train_rows"] == job["settings"]["max_train"] or job["dev_rows"] == job["settings"]["max_eval"]


def cautions(rows: Sequence[Row]) -> list[str]:
    """Why the rows may not be comparable, with each other or with published scores."""
    runs = [run for row in rows for run in row.runs]
    records = [run.config for run in runs]
    records += [day.reached._asdict() for run in runs for day in run.days.values()]
    jobs = [job for row in rows for by_task in row.jobs for job in by_task.values()]
    budget = ("days", "day_length", "epochs", "steps")
    kinds = {
        "code (model.py or objectives.py)": [record["code"] for record in records],
        "corpora": [record["inputs"]["corpus (--data)"] for record in records],
        "hardware": [record["hardware"] for record in records],
        "pooling": [job["model"]["pooling"] for job in jobs],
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
    writer = csv.writer(text, lineterminator="\n")
    for size, name, *rest in lines:
        if name.startswith(("=", "+", "-", "@")):  # a spreadsheet would run it
            name = f"'{name}"
        writer.writerow([size, name, *rest])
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
        for jobs, seed in zip(row.jobs, [run.settings["seed"] for run in row.runs] or [None], strict=True):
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

    pictures = []
    if importlib.util.find_spec("matplotlib"):
        pictures = figures.draw(out, rows, columns)
    else:
        note("the figures need an extra: pip install matplotlib, then repeat with --report-only")

    sections = ["# Results", as_markdown(lines).rstrip(), LEGEND]
    if notes := [*cautions(rows), *left_out]:
        sections.append("\n".join(f"- {line}" for line in notes))
    if leads := gains(rows, columns):
        sections.append(f"## Gain from pretraining\n\n{as_markdown(leads)}\n{GAINS_LEGEND}")
    if columns:
        broadest = max(columns, key=lambda heading: len(columns[heading]))
        sizes, caption = pareto.table(rows, broadest, columns[broadest])
        if sizes:
            sections.append(f"## Sizes\n\n{as_markdown(sizes)}\n{caption}")
    text = "\n\n".join(sections)
    images = "\n".join(f"![{name}]({name})" for name in pictures)
    write_text(out / "report.md", f"{text}\n\n{images}\n")
    return f"\n{text}\n\nIn {out}: {', '.join(['report.md', 'table1.csv', 'table1.tex', 'seeds.csv', *pictures])}"
