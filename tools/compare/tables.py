"""A study's tables, as lines of cells: the paper's Table 1, gains, learning rates, every pair and every seed."""

import csv
import itertools
import re
import statistics
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from extras.finetuning.lr_search import is_at_the_edge, show_trials
from support.cli import show_duration
from support.files import Record
from support.results import deviation
from tools.compare import evidence
from tools.compare.rows import BASELINE
from tools.compare.study import Arm, Column, Columns, Comparison, Study, metric_of, with_split
from tools.compare.verdict import BEST, NOT_SIGNIFICANT, standing
from tools.probe import PROBES

Lines = list[list[str]]
NAMES = ["Size", "Pretraining"]
ABOUT = ["Seeds", "Steps", "Tokens", "Time", "Ended by", "Hardware"]
PAPERS = {
    "recipe": "paper",
    "arch": "bert",
    "days": 5,
    "day_length": 86400,
    "steps": None,
    "init": None,
    "continue_from": None,
}
AT_EDGE = " (at the edge)"
LATEX_SIGNS = {"\\": r"\textbackslash{}", "~": r"$\sim$", "^": r"\^{}", "<": "$<$", ">": "$>$", "|": "$|$"}
LATEX = str.maketrans(LATEX_SIGNS | {character: "\\" + character for character in "&%$#_{}"})


def about(arm: Arm) -> list[str]:
    counts = {len(row.job.stored["runs"]) for row in arm.rows if row.scoring.task not in PROBES and not row.day}
    tuning = "-".join(map(str, sorted({min(counts), max(counts)}))) if counts else ""
    if not arm.runs:
        return [tuning or str(len({row.pretraining_seed for row in arm.rows})), "", "", "", "", ""]
    return [
        f"{len(arm.runs)} x {tuning}" if tuning else str(len(arm.runs)),
        f"{arm.mean('step'):,.0f}",
        f"{arm.mean('tokens'):,.0f}",
        show_duration(arm.mean("seconds")),
        " and ".join(sorted({run.ended_by for run in arm.runs})),
        "; ".join(sorted({run.hardware for run in arm.runs})),
    ]


def headings(columns: Columns) -> list[str]:
    return [with_split(heading, column) for heading, column in columns.items()]


def cells(comparison: Comparison, column: Column) -> list[str]:
    """For each arm: its mean, its deviation and its mark. A baseline is set against all sizes."""
    sizes = {arm.size for arm in comparison.arms}
    standings = {size: standing(comparison, column, sizes if size == BASELINE else [size, BASELINE]) for size in sizes}
    found = []
    for arm in comparison.arms:
        words = []
        if (own := arm.scores(column)) and (marks := standings[arm.size]):
            spread = deviation(own)
            words = [f"{statistics.fmean(own):z.1f}", "" if spread is None else f"({spread:.1f})", marks.mark(arm)]
        found.append(" ".join(filter(None, words)))
    return found


def is_the_papers(arm: Arm) -> bool:
    return any(run.config["corpus"] == ["wikibooks"] and PAPERS.items() <= run.settings.items() for run in arm.runs)


def published(arm: Arm) -> dict[str, str] | None:
    """The arm's line of Table 1 in Yamaguchi et al. (2021), if it has one."""
    with open(Path(__file__).with_name("table1.csv"), newline="") as file:
        table = {(line["size"], line["objective"]): line for line in csv.DictReader(file)}
    if arm.name == "google-bert/bert-base-uncased":
        return table["base", "upper bound"]
    return table.get((arm.size, arm.runs[0].title)) if is_the_papers(arm) else None


def scores(comparison: Comparison, columns: Columns) -> Lines:
    """The paper's Table 1, and below it the scores that need no model."""
    lines = [[*NAMES, *headings(columns), *ABOUT]]
    blank = ["" for _ in ABOUT]
    for arm, *own in zip(comparison.arms, *(cells(comparison, column) for column in columns.values()), strict=True):
        lines.append([arm.size, arm.name, *own, *about(arm)])
        if any(map(is_the_papers, comparison.arms)) and (theirs := published(arm)):
            lines.append([arm.size, f"{arm.name}, as published", *(theirs.get(name, "") for name in columns), *blank])
    floors = [comparison.floors(column) for column in columns.values()]
    for name in dict.fromkeys(itertools.chain(*floors)):
        lines.append(["", f"trivial: {name}", *(f"{one[name]:z.1f}" if name in one else "" for one in floors), *blank])
    return lines


def by_budget(rungs: Sequence[Comparison], columns: Columns) -> dict[str, Lines]:
    """For each column, a ladder's arms by its budgets, and their seeds."""
    found = {}
    for heading, column in columns.items():
        by_rung = [{(size, name): rest for size, name, *rest in scores(rung, {heading: column})[1:]} for rung in rungs]
        lines = [[*NAMES, *(rung.title for rung in rungs), "Seeds"]]
        for names in dict.fromkeys(itertools.chain(*sorted(by_rung, key=len, reverse=True))):
            own = [rung.get(names, ["", ""]) for rung in by_rung]
            seeds = ", ".join(dict.fromkeys(one[1] for one in own if one[1]))
            lines.append([*names, *(one[0] for one in own), seeds])
        found[f"{heading}: {metric_of(column)}"] = lines
    return found


def gains(study: Study) -> Lines:
    """Over what each arm started from: the model that --init named, or else its encoder with fresh weights."""
    lines = [[*NAMES, *headings(study.columns)]]
    for comparison in study.comparisons:
        for arm, start in itertools.product(comparison.arms, repeat=2):
            if arm.runs and not start.runs and arm.model.start == start.model.start:
                gained = [gain(arm, start, comparison, column) for column in study.columns.values()]
                lines.append([arm.size, arm.label, *gained])
    return lines


def gain(arm: Arm, start: Arm, comparison: Comparison, column: Column) -> str:
    if not (found := comparison.lead(arm, start, column)):
        return ""
    doubt = " ?" if 1 in (len(arm.scores(column)), len(start.scores(column))) else ""
    return f"{found.points:+z.1f}{doubt if found.is_clear else ' ' + NOT_SIGNIFICANT}"


def learning_rates(study: Study) -> Lines:
    """The peak rate of each arm's pretraining, and of its fine-tunings. Its seeds may have chosen several."""
    tasks = {name: one for name, one in study.columns.items() if len(one) == 1 and one[0].task not in PROBES}
    lines = [[*NAMES, "In pretraining", *tasks]]
    for arm in study.arms:
        lrs = [{run.settings["lr"] for run in arm.runs}]
        lrs += [{row.lr for (row,) in arm.by_seed(column)} for column in tasks.values()]
        lines.append([arm.size, arm.label, *(", ".join(f"{lr:g}" for lr in sorted(own)) for own in lrs)])
    return lines


def searches(study: Study) -> Lines:
    """For each search, the rates with their scores, the choice and the cost."""
    lines = [[*NAMES, "Rate of", "Chosen", "Tried", "Steps in all trials"]]
    for arm in study.arms:
        found = [("pretraining", run.search) for run in arm.runs[:1]]
        found += {row.job.path: (row.scoring.task, row.job.search) for row in arm.rows if not row.day}.values()
        lines += [[arm.size, arm.label, what, *about_search(search)] for what, search in found if search]
    return lines


def about_search(search: Record) -> list[str]:
    tried = dict(search["tried"])
    remark = AT_EDGE if is_at_the_edge(search["chosen"], tried) else ""
    remark = " (all tied)" if len(set(tried.values())) == 1 else remark
    return [f"{search['chosen']:g}{remark}", show_trials(search), f"{search['steps']:,}"]


# For the CSV files. "Terms" tells apart the comparisons of a study that has several.


def unrounded(study: Study) -> Iterator[list[object]]:
    """Each arm once, with the mean and the deviation in columns of their own. The last say which set was scored."""
    sets = {f"{name} set": column[0].split for name, column in study.columns.items()}
    yield [*NAMES, *(name + end for name in study.columns for end in ("", " std")), *ABOUT, "Terms", *sets]
    for arm in study.arms:
        values = [arm.scores(column) for column in study.columns.values()]
        numbers = [number for own in values for number in (statistics.fmean(own) if own else None, deviation(own))]
        facts = [re.sub(r"(?<=\d),(?=\d)", "", fact) for fact in about(arm)]
        yield [arm.size, arm.name, *numbers, *facts, arm.terms, *sets.values()]


def every_pair(study: Study) -> Iterator[list[object]]:
    """In each column of each comparison, the lead of each arm over each one below it, with its 95% interval."""
    yield ["Score", *NAMES, "Other size", "Other", "Lead", "Low", "High", "Terms", "Set"]
    for comparison, (heading, column) in itertools.product(study.comparisons, study.columns.items()):
        ranked = comparison.ranked(column)
        for arm, other in itertools.combinations(ranked, 2):
            points, margin = evidence.lead(ranked[arm], ranked[other], ranked.values())
            numbers = [round(number, 2) for number in (points, points - margin, points + margin)]
            yield [heading, arm.size, arm.name, other.size, other.name, *numbers, comparison.title, column[0].split]


def every_seed(study: Study) -> Iterator[list[object]]:
    """The rows behind the table, each with its best and its last dev score, and any test score."""
    yield [*NAMES, "Pretraining seed", "Task", "Seed", "Best", "Last", "Learning rate", "Score", "Terms", "Test"]
    titles = {column[0]: heading for heading, column in study.columns.items() if len(column) == 1}
    for arm in study.arms:
        for row in (row for row in arm.rows if not row.day):
            scored = [arm.size, arm.name, row.pretraining_seed, row.scoring.task, row.seed]
            yield [*scored, row.best, row.last, row.lr, titles[row.scoring], arm.terms, row.test]


# Lines of cells as Markdown and LaTeX. A line starts with a size and a name, which stay text in each.


def as_markdown(lines: Sequence[Sequence[str]]) -> str:
    markup = re.compile(r"([\\|<\[`*~]|\b_|_\b)")
    header, *body = ([markup.sub(r"\\\1", size), markup.sub(r"\\\1", name), *cells] for size, name, *cells in lines)
    return "".join(f"| {' | '.join(line)} |\n" for line in [header, ["---"] * len(header), *body])


def escaped(text: str) -> str:
    return text.translate(LATEX).replace("--", "-{}-")


def as_latex(tables: dict[str, Lines]) -> str:
    """Each comparison's lines under its title."""
    header = next(iter(tables.values()))[0]
    text = [rf"\begin{{tabular}}{{ll{'r' * (len(header) - 2)}}}", r"\hline", latex_line(map(escaped, header))]
    for title, (_, *body) in tables.items():
        text += [r"\hline", *subheading(title, len(header)), *(latex_line(map(escaped, line)) for line in body)]
    return "\n".join([*text, r"\hline", r"\end{tabular}", ""])


def as_booktabs(tables: dict[str, Lines], caption: str) -> str:
    """A whole table for a paper: the columns up to that of the seeds, with the sizes only if there are several."""
    header = next(iter(tables.values()))[0]
    header = header[: len(header) - header[::-1].index("Seeds")]
    first = 0 if len({size for _, *body in tables.values() for size, *_ in body} - {"", BASELINE}) > 1 else 1
    text = [r"% Needs \usepackage{booktabs}", r"\begin{table*}[t]", r"\centering\small"]
    text += [rf"\begin{{tabular}}{{{'l' * (2 - first)}{'c' * (len(header) - 2)}}}", r"\toprule"]
    text.append(latex_line(map(escaped, header[first:])))
    for title, (_, *body) in tables.items():
        text += [r"\midrule", *subheading(title, len(header) - first)]
        for size, name, *own, seeds in (line[: len(header)] for line in body):
            line = [size, f"{{{escaped(name)}}}", *map(typeset, own), seeds.replace("x", r"$\times$")]
            text.append(latex_line(line[first:]))  # with no braces, LaTeX would read a name's leading [
    return "\n".join([*text, r"\bottomrule", r"\end{tabular}", rf"\caption{{{caption}}}", r"\end{table*}", ""])


def latex_line(cells: Iterable[str]) -> str:
    return " & ".join(cells) + r" \\"


def subheading(title: str, width: int) -> list[str]:
    return [rf"\multicolumn{{{width}}}{{l}}{{\emph{{{escaped(title)}}}}} \\"] if title else []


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
