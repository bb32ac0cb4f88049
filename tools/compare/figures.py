"""A study's pictures: scores by arm and by budget, each seed's score, and the paper's Figures 2 to 6.

They are drawn at the width of a paper's page, and need no colour. They have no titles: the report has their captions.
"""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from support.cli import Flags
from support.files import check_ours, replacing
from tools.compare import evidence
from tools.compare.ladder import COSTS, Ladder
from tools.compare.rows import BASELINE
from tools.compare.study import Arm, Column, Comparison, Study, metric_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

CREATOR = "plainbert's report"
PAGE_WIDTH = 6.5  # inches
STYLE: dict[Any, Any] = {"font.size": 9, "axes.titlesize": 9, "legend.fontsize": 8, "legend.frameon": False}
STYLE |= {"axes.spines.top": False, "axes.spines.right": False, "pdf.fonttype": 42}  # publishers refuse Type 3
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")  # Okabe and Ito's
MARKERS = "os^DvPX<>*h"
DASHES = ("--", ":", "-.")
APART = 4  # points between the marks of arms that have the same place on an axis
SHIFTED = "Where all arms have the same cost, they are drawn side by side."
INTERVALS = "Bars and bands are 95% intervals of the mean over the seeds."
Dot = tuple[float, float, float]  # its place, its score, and how far its bar reaches


def draw(out: Path, study: Study, ladder: Ladder) -> dict[str, str]:
    """Each as PNG and as PDF. Returns their captions by their names."""
    from matplotlib import rc_context

    earlier_report = (out / "report.md").read_text("utf-8") if (out / "report.md").exists() else ""
    with rc_context(STYLE):
        pictures = pictures_of(study, ladder)
        for (name, (figure, _)), kind in itertools.product(pictures.items(), ["png", "pdf"]):
            mark = "(?i)matplotlib" if f"({name}.png)" in earlier_report else CREATOR  # an old one may name no creator
            check_ours(out / f"{name}.{kind}", mark, "--out")
            with replacing(out / f"{name}.{kind}") as file:
                figure.savefig(file, format=kind, dpi=150, metadata={"Creator": CREATOR})
    return {name: caption for name, (_, caption) in pictures.items()}


def pictures_of(study: Study, ladder: Ladder) -> dict[str, tuple[Figure, str]]:
    """With their captions. One that would show a single dot is left out."""
    pretrained = [arm for arm in study.arms if arm.runs]
    pictures: dict[str, tuple[Figure, str]] = {}
    for heading, column in study.columns.items():
        name = "glue" if len(column) > 1 else column[0].task
        if {f"scaling-{name}", f"scores-{name}"} & pictures.keys():  # a task's latest scoring has the name
            continue
        if any(curve[1:] for curve in ladder.curves(column)):
            caption = f"{heading} by the budget of pretraining. {SHIFTED} {INTERVALS}"
            pictures[f"scaling-{name}"] = scaling(study, ladder, column), caption
        if heading not in study.headlines:
            continue
        if any(arm.scores(column, day=1) for arm in pretrained):
            caption = f"{heading} in the course of pretraining. {SHIFTED} {INTERVALS}"
            pictures[f"scores-{name}"] = score_curves(study, column), caption
        elif not ladder.rungs and sum(bool(arm.scores(column)) for arm in pretrained) > 1:
            pictures[f"scores-{name}"] = score_bars(study, column), f"{heading} after pretraining. {INTERVALS}"
    if any(sum(len(arm.scores(column)) for arm in study.arms) > 1 for column in study.columns.values()):
        pictures["seeds"] = seed_dots(study), "A dot for each seed, and a stroke for their mean."
    for size in dict.fromkeys(arm.size for arm in pretrained):
        caption = f"Size {size}: the training loss (faint lines) and the held-out loss (marks)."
        pictures[f"loss-{size}"] = loss_curves([arm for arm in pretrained if arm.size == size]), caption
    return pictures


def panels(count: int, most_across: int, height: float = 2.6, sharey: bool = False) -> tuple[Figure, np.ndarray]:
    """A figure and its grid of panels, of which the first `count` are shown."""
    from matplotlib.figure import Figure

    down = math.ceil(count / most_across)
    across = math.ceil(count / down)
    figure = Figure(figsize=(max(PAGE_WIDTH, 2.1 * across), height * down + 0.4), layout="constrained")
    grid = figure.subplots(down, across, squeeze=False, sharey=sharey)
    for panel in grid.flat[count:]:
        panel.set_visible(False)
    return figure, grid


def plain(text: str) -> str:
    return text.replace("$", r"\$")


def name_of(arm: Arm, study: Study) -> str:
    has_several_sizes = len({one.size for one in study.arms} - {BASELINE}) > 1
    return plain(f"{arm.name}, {arm.size}" if has_several_sizes and arm.size != BASELINE else arm.name)


def look(number: int) -> Flags:
    return {"color": COLOURS[number % len(COLOURS)], "marker": MARKERS[number % len(MARKERS)], "markersize": 4.5}


def look_of(arm: Arm, study: Study) -> Flags:
    """It is the same at every budget, and in every picture of scores."""
    names = list(dict.fromkeys((one.size, one.name) for one in study.arms if one.runs))
    return look(names.index((arm.size, arm.name)))


def mean_and_margin(arm: Arm, comparison: Comparison, column: Column, day: int | None = None) -> tuple[float, float]:
    every = {one: own for one in comparison.arms if len(own := one.replicates(column, day))}
    return every[arm][:, 0].mean(), evidence.margin_of_mean(every[arm], every.values())


def add_legend(figure: Figure) -> None:
    """One for all panels, below them."""
    marks: dict[str, Any] = {}
    for panel in figure.axes:
        marks |= {label: mark for mark, label in zip(*panel.get_legend_handles_labels(), strict=True)}
    across = max(1, min(4, 90 // (6 + max(map(len, marks), default=0))))
    figure.legend(marks.values(), marks.keys(), loc="outside lower center", ncols=across)
    figure.set_figheight(figure.get_figheight() + 0.18 * math.ceil(len(marks) / across))


# Scores.


def draw_baselines(panel: Axes, study: Study, comparison: Comparison, column: Column, upright: bool = False) -> None:
    """A line in a band for each model that we did not pretrain."""
    line, band = (panel.axvline, panel.axvspan) if upright else (panel.axhline, panel.axhspan)
    baselines = [arm for arm in study.arms if not arm.runs]
    for arm, dashes in zip(baselines, itertools.cycle(DASHES)):
        if arm in comparison.arms and arm.scores(column):
            mean, margin = mean_and_margin(arm, comparison, column)
            line(mean, color="0.25", ls=dashes, linewidth=1, label=name_of(arm, study))
            band(mean - margin, mean + margin, color="0.5", alpha=0.18, linewidth=0)


def draw_curves(panel: Axes, study: Study, curves: dict[Arm, list[Dot]]) -> None:
    """Arms are shifted sideways only along a cost that was equal for all, where the shift can mislead nobody."""
    from matplotlib.transforms import offset_copy

    budgets = np.array([place for place, _, _ in max(curves.values(), key=len, default=[])])
    are_equal = all(np.isclose(budgets, dot[0], rtol=0.02, atol=0).any() for dots in curves.values() for dot in dots)
    for number, (arm, dots) in enumerate(curves.items()):
        places, means, margins = np.array(dots).T
        panel.update_datalim(np.column_stack([np.tile(places, 2), np.append(means - margins, means + margins)]))
        shift = APART * (number - (len(curves) - 1) / 2) if are_equal else 0
        shifted = offset_copy(panel.transData, panel.get_figure(), x=shift, units="points")  # type: ignore[arg-type]
        style = look_of(arm, study)
        panel.plot(places, means, linewidth=1, label=name_of(arm, study), transform=shifted, **style)
        for place, mean, margin in dots:
            ends = [mean - margin, mean + margin]
            panel.plot([place, place], ends, color=style["color"], linewidth=0.8, transform=shifted)
    panel.margins(x=0.15)
    panel.autoscale_view()
    panel.grid(axis="y", alpha=0.25)


def scaling(study: Study, ladder: Ladder, column: Column) -> Figure:
    """A panel for each cost that is known."""
    curves = ladder.curves(column)
    known = [cost for cost in COSTS[1:] if all(point.costs[cost] for curve in curves for point in curve)]
    figure, grid = panels(len(known), most_across=3, sharey=True)
    for panel, cost in zip(grid.flat, known, strict=True):
        panel.set(xscale="log", xlabel=f"{cost} of pretraining")
        dots = {curve[0].arm: [(one.costs[cost], one.score, one.margin) for one in curve] for curve in curves}
        draw_curves(panel, study, dots)
        draw_baselines(panel, study, ladder.rungs[-1], column)
        label_costs(panel)
    grid[0, 0].set_ylabel(metric_of(column))
    add_legend(figure)
    return figure


def label_costs(panel: Axes) -> None:
    """With at least two labels, which a logarithmic axis needs to be read, and few enough for a narrow panel."""
    from matplotlib import ticker

    low, high = panel.get_xlim()
    powers = ticker.LogLocator(subs=(1, 3) if high < 200 * low else (1,))
    locator = ticker.MaxNLocator(3) if high < 10 * low else powers
    panel.xaxis.set(major_locator=locator, major_formatter=ticker.EngFormatter(sep=""))
    panel.minorticks_off()


def score_curves(study: Study, column: Column) -> Figure:
    """A column of panels for each comparison and size: scores by epoch, and below them by day."""
    groups = {(one.title, arm.size): one for one in study.comparisons for arm in one.arms if arm.runs}
    figure, grid = panels(2 * len(groups), most_across=len(groups), sharey=True)
    for (along, (title, size)), panel in zip(itertools.product(["Epochs", "Days"], groups), grid.flat, strict=True):
        arms = [arm for arm in groups[title, size].arms if arm.size in (size, BASELINE) and arm.scores(column)]
        comparison = Comparison(title, arms)
        draw_curves(panel, study, {arm: by_day(arm, comparison, column, along) for arm in arms if arm.runs})
        draw_baselines(panel, study, comparison, column)
        panel.set(title=plain(title), xlabel=f"{along} of pretraining", ylabel=metric_of(column))
        panel.locator_params("x", integer=along == "Days")
    add_legend(figure)
    return figure


def by_day(arm: Arm, comparison: Comparison, column: Column, along: str) -> list[Dot]:
    """For each day that was scored, at that day or at its share of the epochs."""
    last = arm.runs[0].settings["days"]
    unit = 1 if along == "Days" else arm.mean("epoch") / last
    days = {day: day if day < last else None for day in range(1, last + 1)}
    scored = {day: key for day, key in days.items() if arm.scores(column, key)}
    return [(day * unit, *mean_and_margin(arm, comparison, column, key)) for day, key in scored.items()]


def score_bars(study: Study, column: Column) -> Figure:
    """A panel for each comparison, and in it a line for each arm."""
    groups = [(one, [arm for arm in one.arms if arm.runs and arm.scores(column)]) for one in study.comparisons]
    groups = [(comparison, arms) for comparison, arms in groups if arms]
    figure, grid = panels(len(groups), most_across=1, height=0.5 + 0.25 * max(len(arms) for _, arms in groups))
    for panel, (comparison, arms) in zip(grid.flat, groups, strict=True):
        for place, arm in enumerate(arms):
            mean, margin = mean_and_margin(arm, comparison, column)
            panel.errorbar(mean, place, xerr=margin, linewidth=1, capsize=2, **look_of(arm, study))
        draw_baselines(panel, study, comparison, column, upright=True)
        panel.set_yticks(range(len(arms)), [name_of(arm, study) for arm in arms])
        panel.set(title=plain(comparison.title), xlabel=metric_of(column), ylim=(len(arms) - 0.5, -0.5))
        panel.grid(axis="x", alpha=0.25)
    add_legend(figure)
    return figure


def seed_dots(study: Study) -> Figure:
    """A panel for each column of the table, and in it a line for each arm."""
    arms = study.arms
    figure, grid = panels(len(study.columns), most_across=3, height=0.7 + 0.2 * len(arms), sharey=True)
    for panel, (heading, column) in zip(grid.flat, study.columns.items(), strict=False):
        for place, arm in enumerate(arms):
            if values := arm.scores(column):
                style = look_of(arm, study) if arm.runs else look(0) | {"color": "0.4"}
                apart = np.linspace(-0.2, 0.2, len(values) + 2)[1:-1]
                panel.plot(values, place + apart, linestyle="", fillstyle="none", **style)
                panel.plot(statistics.fmean(values), place, "|", color="black", markersize=10)
        # The highest score that needs no model. A correlation's is 0, which would only squeeze the dots together.
        name, score = max(Comparison("", arms).floors(column).items(), key=lambda floor: floor[1], default=("", 0))
        if score > 0:
            panel.axvline(score, color="0.25", ls="--", linewidth=1, label="a trivial predictor")
        panel.set(title=plain(heading), xlabel=metric_of(column))
        panel.grid(alpha=0.25)
    names = [name_of(arm, study) + plain(f" ({arm.terms})" if arm.terms else "") for arm in arms]
    grid[0, 0].set_yticks(range(len(arms)), names)
    grid[0, 0].set_ylim(len(arms) - 0.5, -0.5)
    figure.set_figwidth(max(PAGE_WIDTH, 0.07 * max(map(len, names)) + 1.6 * grid.shape[1]))
    add_legend(figure)
    return figure


# Losses.


def loss_curves(arms: Sequence[Arm]) -> Figure:
    """A panel for each objective, since their losses are on different scales."""
    objectives = dict.fromkeys(arm.runs[0].title for arm in arms)
    labels = {arm: plain(arm.label.removeprefix(arm.runs[0].title).strip(", ()")) or "held out" for arm in arms}
    distinct = list(dict.fromkeys(labels.values()))
    figure, grid = panels(len(objectives), most_across=3, height=2.1)
    for panel, objective in zip(grid.flat, objectives, strict=False):
        for arm in (arm for arm in arms if arm.runs[0].title == objective):
            draw_losses(panel, arm, look(distinct.index(labels[arm])), labels[arm])
        panel.set(title=plain(objective), xlabel="step", ylabel="loss", xlim=(0, None))
    add_legend(figure)
    return figure


def draw_losses(panel: Axes, arm: Arm, style: Flags, label: str) -> None:
    """A sum's parts are dashed."""
    parts = [key for key in arm.runs[0].log[-1] if key.endswith("_loss") and not key.startswith("val_")]
    styles: dict[str, Flags] = {"loss": {"alpha": 0.3}, "val_loss": style | {"label": label, "linestyle": ""}}
    for key, dashes in zip(parts, itertools.cycle(DASHES)):
        styles[key] = {"alpha": 0.5, "ls": dashes, "label": key.removesuffix("_loss")}
    for run, (key, own) in itertools.product(arm.runs, styles.items()):
        losses = {line["step"]: line[key] for line in run.log if line.get(key) is not None}
        own = own | {"color": style["color"]} | ({} if run is arm.runs[0] else {"label": None})
        panel.plot(list(losses), list(losses.values()), linewidth=1, **own)
