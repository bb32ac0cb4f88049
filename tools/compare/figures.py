"""A study's pictures: scores by budget, each seed's score, and the paper's Figures 2 to 6."""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from support import results
from support.cli import Flags
from support.files import check_ours, replacing
from tools.compare.ladder import COSTS, Ladder
from tools.compare.rows import BASELINE
from tools.compare.study import Arm, Column, Comparison, Study

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

CREATOR = "plainbert's report"
DASHES = ("--", ":", "-.")
Dot = tuple[float, float, float]  # its place, its score, and how far its bar reaches


def draw(out: Path, study: Study, ladder: Ladder) -> list[str]:
    """Each as PNG and as PDF. Returns their names."""
    from matplotlib import rc_context

    sizes = list(dict.fromkeys(arm.size for arm in study.arms if arm.runs))
    has_days = any(row.day for arm in study.arms for row in arm.rows)
    pictures = {}
    for heading, column in reversed(study.columns.items()):  # so that a task's latest scoring keeps the name
        name = "glue" if len(column) > 1 else column[0].task
        if ladder.curves(column):
            pictures[f"scaling-{name}"] = scaling(ladder, heading, column)
        if sizes and heading in study.headlines and (has_days or not ladder.rungs):
            pictures[f"scores-{name}"] = score_curves(study, heading, column, has_days)
    if study.columns:
        pictures["seeds"] = seed_dots(study)
    for size in sizes:
        pictures[f"loss-{size}"] = loss_curves([arm for arm in study.arms if arm.runs and arm.size == size])
    earlier_report = (out / "report.md").read_text("utf-8") if (out / "report.md").exists() else ""
    for name, kind in itertools.product(pictures, ["png", "pdf"]):
        mark = "(?i)matplotlib" if f"({name}.png)" in earlier_report else CREATOR  # a stored one may name no creator
        check_ours(out / f"{name}.{kind}", mark, "--out")
        with replacing(out / f"{name}.{kind}") as file, rc_context({"pdf.fonttype": 42}):  # publishers refuse Type 3
            pictures[name].savefig(file, format=kind, dpi=110, metadata={"Creator": CREATOR})
    return list(pictures)


def panels(count: int, most_across: int, sharey: bool = False) -> tuple[Figure, np.ndarray]:
    """A figure and its grid of panels, of which the first `count` are shown."""
    from matplotlib.figure import Figure

    down = math.ceil(count / most_across)
    across = math.ceil(count / down)
    figure = Figure(figsize=(max(6.5, 4.4 * across), 3.4 * down + 0.4), layout="constrained")
    grid = figure.subplots(down, across, squeeze=False, sharey=sharey)
    for panel in grid.flat[count:]:
        panel.set_visible(False)
    return figure, grid


def plain(text: str) -> str:
    return text.replace("$", r"\$")


def with_size(arm: Arm) -> str:
    return plain(arm.name if arm.size == BASELINE else f"{arm.name} ({arm.size})")


def draw_curves(panel: Axes, curves: dict[Arm, list[Dot]], arms: Sequence[Arm], column: Column) -> None:
    """A line with its bars for each curve, and a level for each of `arms` that we did not pretrain."""
    for arm, dots in curves.items():
        places, means, margins = np.array(dots).T
        (line,) = panel.plot(places, means, "o-", label=with_size(arm))
        panel.errorbar(places, means, margins, color=line.get_color(), capsize=3, linewidth=1, alpha=0.6)
    for arm, dashes in zip([arm for arm in arms if not arm.runs and arm.scores(column)], itertools.cycle(DASHES)):
        panel.axhline(statistics.fmean(arm.scores(column)), color="0.3", ls=dashes, linewidth=1, label=with_size(arm))
    panel.grid(alpha=0.25)


def scaling(ladder: Ladder, heading: str, column: Column) -> Figure:
    """A panel for each cost that is known."""
    from matplotlib import ticker

    curves = ladder.curves(column)
    known = [cost for cost in COSTS[1:] if all(point.costs[cost] for curve in curves for point in curve)]
    figure, grid = panels(len(known), most_across=3, sharey=True)
    figure.suptitle(f"{plain(heading)}: the mean dev score and its 95% interval over seeds", fontsize="medium")
    for panel, cost in zip(grid.flat, known, strict=True):
        dots = {curve[0].arm: [(one.costs[cost], one.score, one.margin) for one in curve] for curve in curves}
        draw_curves(panel, dots, ladder.levels, column)
        panel.set(xscale="log", xlabel=f"{cost} of pretraining")
        panel.xaxis.set(major_locator=ticker.LogLocator(subs=(1, 2, 5)), major_formatter=ticker.EngFormatter(sep=""))
        panel.minorticks_off()
    grid[0, 0].set_ylabel(column[0].metric.replace("_", " ") if len(column) == 1 else heading)
    figure.legend(*panel.get_legend_handles_labels(), loc="outside right center", fontsize="small", frameon=False)
    return figure


def score_curves(study: Study, heading: str, column: Column, has_days: bool) -> Figure:
    """A panel for each comparison and size: scores by epoch, and below them by day if several were fine-tuned."""
    axes = ["epochs of pretraining", "day"][: 1 + has_days]
    groups = {(title, arm.size): arms for title, arms in study.comparisons for arm in arms if arm.runs}
    figure, grid = panels(len(axes) * len(groups), most_across=len(groups), sharey=True)
    for (along, (title, size)), panel in zip(itertools.product(axes, groups), grid.flat, strict=True):
        arms = [arm for arm in groups[title, size] if arm.size in (size, BASELINE) and arm.scores(column)]
        draw_curves(panel, {arm: by_day(arm, column, along) for arm in arms if arm.runs}, arms, column)
        panel.set(title=plain(title), xlabel=along, ylabel=heading, xlim=(0, 1.05 * panel.get_xlim()[1]))
        if arms:
            panel.legend(fontsize="x-small", loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    figure.set_figwidth(figure.get_figwidth() + 2 * len(groups))
    return figure


def by_day(arm: Arm, column: Column, along: str) -> list[Dot]:
    """For each day that was fine-tuned: that day or its share of the epochs, the mean score and its deviation."""
    days = arm.runs[0].settings["days"]
    unit = 1 if along == "day" else arm.mean("epoch") / days
    scores = {day: arm.scores(column, day if day < days else None) for day in range(1, days + 1)}
    return [(day * unit, statistics.fmean(own), results.deviation(own) or 0) for day, own in scores.items() if own]


# Each seed's score.


def seed_dots(study: Study) -> Figure:
    """A panel for each column of the table, and in it a line for each arm."""
    arms = study.arms
    figure, grid = panels(len(study.columns), most_across=5, sharey=True)
    down, across = grid.shape
    figure.set_size_inches(3.2 + 2 * max(2, across), 0.5 + down * (1 + 0.28 * len(arms)))
    figure.suptitle("Best dev scores: a dot for each seed, a bar for their mean", fontsize="medium")
    for panel, (heading, column) in zip(grid.flat, study.columns.items(), strict=False):
        draw_dots(panel, arms, column)
        panel.set_title(heading)
    has_several_sizes = len({arm.size for arm in arms if arm.runs}) > 1
    names = [f"{arm.size}: {arm.label}" if has_several_sizes and arm.size != BASELINE else arm.label for arm in arms]
    grid[0, 0].set_yticks(range(len(arms)), map(plain, names))
    grid[0, 0].set_ylim(len(arms) - 0.5, -0.5)
    return figure


def draw_dots(panel: Axes, arms: list[Arm], column: Column) -> None:
    for place, arm in enumerate(arms):
        if values := arm.scores(column):
            not_pretrained = "C1" if arm.size == BASELINE else "C7"
            colour = "C0" if arm.runs else not_pretrained
            panel.plot(values, [place for _ in values], "o", color=colour, alpha=0.55, markersize=5)
            panel.plot(statistics.fmean(values), place, "|", color="black", markersize=11)
    panel.grid(alpha=0.25)
    # The highest score that needs no model. A correlation's is 0, which would only squeeze the dots together.
    name, score = max(Comparison("", arms).floors(column).items(), key=lambda floor: floor[1], default=("", 0))
    if score > 0:
        panel.axvline(score, color="0.3", ls="--", linewidth=1)
        panel.set_xlabel(f"dashed: {name}", fontsize="x-small")


# Losses.


def loss_curves(arms: Sequence[Arm]) -> Figure:
    """A panel for each objective, since their losses are on different scales."""
    objectives = dict.fromkeys(arm.runs[0].title for arm in arms)
    figure, grid = panels(len(objectives), most_across=3)
    figure.suptitle(f"Size {arms[0].size}: training loss (faint) and held-out loss (x)", fontsize="medium")
    for panel, objective in zip(grid.flat, objectives, strict=False):
        for number, arm in enumerate(arm for arm in arms if arm.runs[0].title == objective):
            draw_losses(panel, arm, colour=f"C{number % 10}")
        panel.set(title=plain(objective), xlabel="step", ylabel="loss", xlim=(0, None))
        panel.legend(fontsize="small", frameon=False)
    return figure


def draw_losses(panel: Axes, arm: Arm, colour: str) -> None:
    """A sum's parts are dashed."""
    parts = [key for key in arm.runs[0].log[-1] if key.endswith("_loss") and not key.startswith("val_")]
    styles: dict[str, Flags] = {"loss": {"alpha": 0.3}, "val_loss": {"label": plain(arm.label), "marker": "x"}}
    for key, dashes in zip(parts, itertools.cycle(DASHES)):
        styles[key] = {"alpha": 0.5, "ls": dashes, "label": key.removesuffix("_loss")}
    for run, (key, style) in itertools.product(arm.runs, styles.items()):
        losses = {line["step"]: line[key] for line in run.log if line.get(key) is not None}
        style = style if run is arm.runs[0] else style | {"label": None}
        panel.plot(list(losses), list(losses.values()), color=colour, linewidth=1, **style)
