"""A study's tables, as lines of cells: the paper's Table 1, the gains from pretraining, every pair, and every seed."""

import csv
import itertools
import re
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from extras import own_task
from extras.rate_search import is_at_the_edge
from finetune import GLUE, SQUAD
from support.cli import show_duration
from support.results import deviation
from tools.compare import evidence
from tools.compare.study import OTHER_DATA, Arm, first_config, read_search, scores
from tools.compare.verdict import BEST, NOT_SIGNIFICANT, Columns, ranked, standing
from tools.probe import PROBES

ABOUT = ["Seeds", "Steps", "Tokens", "Time", "Ended by", "Hardware"]
AT_EDGE = " (at the edge)"
LATEX_SIGNS = {"\\": r"\textbackslash{}", "~": r"$\sim$", "^": r"\^{}", "<": "$<$", ">": "$>$", "|": "$|$"}
LATEX = str.maketrans(LATEX_SIGNS | {character: "\\" + character for character in "&%$#_{}"})


def columns_of(arms: Sequence[Arm]) -> Columns:
    """Scores on other data than the latest get columns of their own, at the end."""
    present = {task for arm in arms for jobs in arm.jobs for task in jobs}
    glue = [task for task in GLUE if task.name in present]
    columns = {task.title: [task.name] for task in glue}
    if len(glue) > 1:
        columns["GLUE Avg." if glue == GLUE else f"Mean of {len(glue)}"] = [task.name for task in glue]
    titles = {task.name: task.title for task in (*GLUE, SQUAD)} | {"custom": own_task.TITLE} | PROBES
    for name in sorted({name.partition(OTHER_DATA)[0] for name in present} - titles.keys()):
        titles[name] = f"{name} (custom)" if name in titles.values() else name
    columns |= {title: [name] for name, title in titles.items() if name in present}
    for name in sorted(present - titles.keys()):
        task, _, number = name.partition(OTHER_DATA)
        columns[f"{titles[task]} (other data {number})"] = [name]
    return columns


def headlines(columns: Columns) -> Columns:
    """Without the columns that another one averages."""
    averaged = {task for tasks in columns.values() if len(tasks) > 1 for task in tasks}
    return {heading: tasks for heading, tasks in columns.items() if len(tasks) > 1 or tasks[0] not in averaged}


def about(arm: Arm) -> list[str]:
    counts = sorted({len(job["runs"]) for jobs in arm.jobs for job in jobs.values() if job["task"] not in PROBES})
    tuning = f"{counts[0]}-{counts[-1]}" if len(counts) > 1 else "".join(map(str, counts))
    if not arm.runs:
        return [tuning or str(len(arm.jobs)), "", "", "", "", ""]
    finals = [run.final.reached for run in arm.runs]
    return [
        f"{len(finals)} x {tuning}" if tuning else str(len(finals)),
        f"{statistics.fmean(final.step for final in finals):,.0f}",
        f"{statistics.fmean(final.tokens for final in finals):,.0f}",
        show_duration(statistics.fmean(final.seconds for final in finals)),
        " and ".join(sorted({run.ended_by for run in arm.runs})),
        "; ".join(sorted({final.hardware for final in finals})),
    ]


def column(arms: Sequence[Arm], tasks: Sequence[str]) -> list[str]:
    """For each arm: its mean, its deviation and its mark."""
    standings = {size: standing(arms, size, tasks) for size in {arm.size for arm in arms}}
    cells = []
    for arm in arms:
        words = []
        if own := scores(arm.jobs, tasks):
            spread = deviation(own)
            words = [f"{statistics.fmean(own):z.1f}", "" if spread is None else f"({spread:.1f})"]
            if found := standings[arm.size]:
                words.append(found.mark(arm))
        cells.append(" ".join(filter(None, words)))
    return cells


def floors(arms: Sequence[Arm], columns: Columns) -> list[list[str]]:
    """The lines for what needs no model."""
    by_column = [evidence.floors(arms, tasks) for tasks in columns.values()]
    names = dict.fromkeys(name for found in by_column for name in found)
    return [["", name, *(f"{found[name]:z.1f}" if name in found else "" for found in by_column)] for name in names]


def gain(arms: Sequence[Arm], arm: Arm, control: Arm, tasks: Sequence[str]) -> str:
    own = evidence.replicates(arm, tasks)
    before = evidence.replicates(control, tasks)
    if not len(own) or not len(before):
        return ""
    found = evidence.lead(own, before, evidence.column(arms, tasks))
    if not found.is_clear:
        return f"{found.points:+z.1f} {NOT_SIGNIFICANT}"
    return f"{found.points:+z.1f} ?" if len(own) == 1 or len(before) == 1 else f"{found.points:+z.1f}"


def control_of(arm: Arm, arms: Sequence[Arm]) -> Arm | None:
    """What a pretrained arm started from: the model that --init named, or else its encoder with fresh weights."""
    init = first_config(arm.runs[0].config)["inputs"].get("--init")
    if not init:
        return next((one for one in arms if not one.runs and (one.size, one.arch) == (arm.size, arm.arch)), None)
    for other in arms:
        models = [job["model"] for jobs in other.jobs for job in jobs.values()]
        if other.size == "other" and any(model["hash"] == init and not model["from_scratch"] for model in models):
            return other
    return None


def gains(arms: Sequence[Arm], columns: Columns) -> list[list[str]]:
    """Each pretrained arm's lead over the model that it started from; no lines if there is no such pair."""
    lines = []
    for arm in arms:
        if arm.runs and (control := control_of(arm, arms)):
            lines.append([arm.size, arm.name, *(gain(arms, arm, control, tasks) for tasks in columns.values())])
    return [["Size", "Pretraining", *columns], *lines] if lines else []


def remark_on(chosen: float, tried: dict[float, float]) -> str:
    """What to know about the rate that a search chose, given each rate's score."""
    if len(set(tried.values())) == 1:
        return " (all tied)"
    return AT_EDGE if is_at_the_edge(chosen, tried) else ""


def searches(arms: Sequence[Arm]) -> list[list[str]]:
    """For each search, the rates with their scores, the choice and the cost; no lines if there was none."""
    lines = []
    for arm in arms:
        found = [("pretraining", read_search(run.folder, run.settings["lr"])) for run in arm.runs]
        found += [(task, job.get("search")) for jobs in arm.jobs for task, job in jobs.items()]
        for what, search in {what: search for what, search in found if search}.items():
            chosen = f"{search['chosen']:g}{remark_on(search['chosen'], dict(search['tried']))}"
            tried = [f"{rate:g}: {'diverged' if score is None else f'{score:.4g}'}" for rate, score in search["tried"]]
            lines.append([arm.size, arm.name, what, chosen, ", ".join(tried), f"{search['steps']:,}"])
    return [["Size", "Pretraining", "Rate of", "Chosen", "Tried", "Steps in all trials"], *lines] if lines else []


def published(arm: Arm, columns: Columns) -> list[str] | None:
    """The scores in Table 1 of Yamaguchi et al. (2021) for this arm, if the paper has it."""
    with open(Path(__file__).with_name("table1.csv"), newline="") as file:
        table = {(line["size"], line["objective"]): line for line in csv.DictReader(file)}
    if arm.is_the_papers:
        line = table.get((arm.size, arm.runs[0].settings["objective"]))
    else:
        line = table["base", "upper bound"] if arm.name == "google-bert/bert-base-uncased" else None
    return None if line is None else [line.get(heading, "") for heading in columns]


def table(arms: Sequence[Arm], columns: Columns) -> list[list[str]]:
    lines = [["Size", "Pretraining", *columns, *ABOUT]]
    blank = ["" for _ in ABOUT]
    for arm, *cells in zip(arms, *(column(arms, tasks) for tasks in columns.values()), strict=True):
        lines.append([arm.size, arm.name, *cells, *about(arm)])
        if any(other.is_the_papers for other in arms) and (theirs := published(arm, columns)):
            lines.append([arm.size, f"{arm.name}, as published", *theirs, *blank])
    return lines + [[*line, *blank] for line in floors(arms, columns)]


def unrounded(arms: Sequence[Arm], columns: Columns) -> Iterator[list[Any]]:
    """The table with the mean and the deviation in columns of their own."""
    yield ["Size", "Pretraining", *(name + end for name in columns for end in ("", " std")), *ABOUT]
    for arm in arms:
        values = [scores(arm.jobs, tasks) for tasks in columns.values()]
        numbers = [number for own in values for number in (statistics.fmean(own) if own else None, deviation(own))]
        yield [arm.size, arm.name, *numbers, *(re.sub(r"(?<=\d),(?=\d)", "", fact) for fact in about(arm))]


def every_pair(arms: Sequence[Arm], columns: Columns) -> Iterator[list[Any]]:
    """In each column, the lead of each arm over each one below it, with its 95% interval."""
    yield ["Score", "Size", "Pretraining", "Other size", "Other", "Lead", "Low", "High"]
    for heading, tasks in columns.items():
        rivals = ranked(arms, tasks)
        for (arm, own), (other, theirs) in itertools.combinations(rivals, 2):
            points, margin = evidence.lead(own, theirs, [replicates for _, replicates in rivals])
            numbers = [round(number, 2) for number in (points, points - margin, points + margin)]
            yield [heading, arm.size, arm.name, other.size, other.name, *numbers]


def every_seed(arms: Sequence[Arm]) -> Iterator[list[Any]]:
    """The scores behind the table, each with the last dev score beside the best."""
    yield ["Size", "Pretraining", "Pretraining seed", "Task", "Seed", "Best", "Last"]
    for arm in arms:
        for jobs, seed in itertools.zip_longest(arm.jobs, [run.settings["seed"] for run in arm.runs]):
            for task, job in sorted(jobs.items()):
                for run in job["runs"]:
                    yield [arm.size, arm.name, seed, task, run["seed"], run["best"], run["last"]]


# Lines of cells as Markdown and LaTeX. A line starts with a size and a name, which stay text in each.


def as_markdown(lines: Sequence[Sequence[str]]) -> str:
    markup = re.compile(r"([\\|<\[`*~]|\b_|_\b)")
    header, *body = ([markup.sub(r"\\\1", size), markup.sub(r"\\\1", name), *cells] for size, name, *cells in lines)
    return "".join(f"| {' | '.join(line)} |\n" for line in [header, ["---"] * len(header), *body])


def escaped(text: str) -> str:
    return text.translate(LATEX).replace("--", "-{}-")


def as_latex(lines: Sequence[Sequence[str]]) -> str:
    header, *body = (" & ".join(map(escaped, line)) + r" \\" for line in lines)
    start = rf"\begin{{tabular}}{{ll{'r' * (len(lines[0]) - 2)}}}"
    return "\n".join([start, r"\hline", header, r"\hline", *body, r"\hline", r"\end{tabular}", ""])


def as_booktabs(lines: Sequence[Sequence[str]], caption: str) -> str:
    """A whole table for a paper, with a rule between sizes. One size alone needs no column."""
    header, *body = lines
    first = 0 if len({size for size, *_ in body} - {"", "other"}) > 1 else 1
    text = [r"% Needs \usepackage{booktabs}", r"\begin{table*}[t]", r"\centering\small"]
    text += [rf"\begin{{tabular}}{{{'l' * (2 - first)}{'c' * (len(header) - 2)}}}", r"\toprule"]
    text.append(" & ".join(map(escaped, header[first:])) + r" \\")
    last_size = None
    for size, name, *cells in body:
        if size != last_size:
            text.append(r"\midrule")
        names = [escaped(size) if size != last_size else "", f"{{{escaped(name)}}}"]  # LaTeX would read a leading [
        text.append(" & ".join([*names[first:], *map(typeset, cells)]) + r" \\")
        last_size = size
    return "\n".join([*text, r"\bottomrule", r"\end{tabular}", rf"\caption{{{caption}}}", r"\end{table*}", ""])


def typeset(cell: str) -> str:
    """61.0 (1.4) * becomes a bold 61.0 with 1.4 below the line."""
    if not cell:
        return "--"
    mean, *rest = cell.split()
    text = rf"\mathbf{{{mean}}}" if BEST in rest else mean
    if rest and rest[0].startswith("("):
        text += rf"_{{\pm {rest[0].strip('()')}}}"
    if NOT_SIGNIFICANT in rest:
        text += r"^{\dagger}"
    return f"${text}$"
