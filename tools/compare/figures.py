"""A study's pictures: each seed's score, scores by epoch and day (the paper's Figures 2 and 6), and losses (3 to 5)."""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from finetune import GLUE_NAMES
from support import results, run_folder
from support.files import check_ours, replacing
from tools.compare import evidence
from tools.compare.study import Arm, scores
from tools.compare.verdict import Columns

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

CREATOR = "plainbert's report"


def draw(out: Path, arms: Sequence[Arm], columns: Columns, headlines: Columns) -> list[str]:
    """Each as PNG and as PDF. Returns their names."""
    from matplotlib import rc_context

    sizes = list(dict.fromkeys(arm.size for arm in arms if arm.runs))
    pictures = {}
    for size in sizes:
        pictures[f"loss-{size}"] = loss_curves([arm for arm in arms if arm.runs and arm.size == size])
    if sizes:
        for heading, tasks in headlines.items():
            name = "glue" if tasks[0] in GLUE_NAMES else tasks[0]
            pictures[f"scores-{name}"] = score_curves(arms, sizes, heading, tasks)
    if columns:
        pictures["seeds"] = seed_dots(arms, columns)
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


def label(arm: Arm) -> str:
    return arm.name.replace("$", r"\$")


# Each seed's score.


def seed_dots(arms: Sequence[Arm], columns: Columns) -> Figure:
    """A panel for each column of the table, and in it a line for each arm."""
    figure, grid = panels(len(columns), most_across=5, sharey=True)
    down, across = grid.shape
    figure.set_size_inches(3.2 + 2 * max(2, across), 0.5 + down * (1 + 0.28 * len(arms)))
    figure.suptitle("Best dev scores: a dot for each seed, a bar for their mean", fontsize="medium")
    for panel, (heading, tasks) in zip(grid.flat, columns.items(), strict=False):
        draw_dots(panel, arms, tasks)
        panel.set_title(heading)
    has_several_sizes = len({arm.size for arm in arms if arm.runs}) > 1
    names = [f"{arm.size}: {label(arm)}" if has_several_sizes and arm.size != "other" else label(arm) for arm in arms]
    grid[0, 0].set_yticks(range(len(arms)), names)
    grid[0, 0].set_ylim(len(arms) - 0.5, -0.5)
    return figure


def draw_dots(panel: Axes, arms: Sequence[Arm], tasks: Sequence[str]) -> None:
    for place, arm in enumerate(arms):
        if values := scores(arm.jobs, tasks):
            not_pretrained = "C1" if arm.size == "other" else "C7"
            colour = "C0" if arm.runs else not_pretrained
            panel.plot(values, [place for _ in values], "o", color=colour, alpha=0.55, markersize=5)
            panel.plot(statistics.fmean(values), place, "|", color="black", markersize=11)
    panel.grid(alpha=0.25)
    # The highest score that needs no model. A correlation's is 0, which would only squeeze the dots together.
    name, score = max(evidence.floors(arms, tasks).items(), key=lambda floor: floor[1], default=("", 0))
    if score > 0:
        panel.axvline(score, color="0.3", ls="--", linewidth=1)
        panel.set_xlabel(f"dashed: {name}", fontsize="x-small")


# Scores by epoch and by day.


def score_curves(arms: Sequence[Arm], sizes: Sequence[str], heading: str, tasks: Sequence[str]) -> Figure:
    """A column for each size: scores by epoch, and below them by day if several were fine-tuned."""
    has_days = any(len(curve(arm, tasks, "day")) > 1 for arm in arms)
    figure, grid = panels(2 * len(sizes) if has_days else len(sizes), most_across=len(sizes), sharey=True)
    figure.set_figheight(figure.get_figheight() + 1.2)  # for the legend
    entries: dict[str, Any] = {}
    for column, size in zip(grid.T, sizes, strict=True):
        draw_scores(column[0], arms, size, tasks, along="epoch")
        column[0].set(title=size, xlabel="epochs of pretraining", ylabel=heading, xlim=(0, None))
        if has_days:
            draw_scores(column[1], arms, size, tasks, along="day")
            column[1].set(xlabel="day", ylabel=heading, xlim=(0, None))
            column[1].locator_params(axis="x", integer=True)
        lines, names = column[0].get_legend_handles_labels()
        entries |= dict(zip(names, lines, strict=True))
    figure.legend(entries.values(), entries, loc="outside lower center", ncols=2, fontsize="small", frameon=False)
    return figure


def draw_scores(panel: Axes, arms: Sequence[Arm], size: str, tasks: Sequence[str], along: str) -> None:
    """Arms that we did not pretrain are level lines. A name has one style in all panels."""
    pretrained = list(dict.fromkeys(arm.name for arm in arms if arm.runs))
    level = list(dict.fromkeys(arm.name for arm in arms if not arm.runs))
    for arm in arms:
        if arm.size not in (size, "other"):
            continue
        if points := curve(arm, tasks, along):
            number = pretrained.index(arm.name)
            places, means, deviations = zip(*points, strict=True)
            colour, marker = f"C{number % 10}", "os^D"[number // 10 % 4]
            panel.errorbar(places, means, deviations, label=label(arm), color=colour, marker=marker, capsize=3)
        elif values := scores(arm.jobs, tasks):
            dashes = ("--", ":", "-.", "-")[level.index(arm.name) % 4]
            panel.axhline(statistics.fmean(values), color="0.3", ls=dashes, linewidth=1, label=label(arm))


def curve(arm: Arm, tasks: Sequence[str], along: str) -> list[tuple[float, float, float]]:
    """For each day that was fine-tuned: that day or its epoch, the mean score and its deviation."""
    points = []
    for number in sorted({number for run in arm.runs for number in run.days}):
        days = [run.days[number] for run in arm.runs if number in run.days]
        if values := scores([day.jobs for day in days], tasks):
            place = number if along == "day" else statistics.fmean(day.reached.epoch for day in days)
            points.append((place, statistics.fmean(values), results.deviation(values) or 0))
    return points


# Losses.


def loss_curves(arms: Sequence[Arm]) -> Figure:
    """A panel for each objective, since their losses are on different scales."""
    objectives = dict.fromkeys(arm.runs[0].title for arm in arms)
    figure, grid = panels(len(objectives), most_across=3)
    figure.suptitle(f"Size {arms[0].size}: training loss (faint) and held-out loss; x marks a day", fontsize="medium")
    for panel, objective in zip(grid.flat, objectives, strict=False):
        for number, arm in enumerate(arm for arm in arms if arm.runs[0].title == objective):
            draw_losses(panel, arm, colour=f"C{number % 10}")
        panel.set(title=objective.replace("$", r"\$"), xlabel="step", ylabel="loss", xlim=(0, None))
        panel.legend(fontsize="small", frameon=False)
    return figure


def draw_losses(panel: Axes, arm: Arm, colour: str) -> None:
    for run in arm.runs:
        log = run_folder.read_log(run.folder)
        training = {line["step"]: line["loss"] for line in log if line.get("loss") is not None}
        held_out = {line["step"]: line["val_loss"] for line in log if line.get("val_loss") is not None}
        name = label(arm) if run is arm.runs[0] else None
        panel.plot(list(training), list(training.values()), color=colour, alpha=0.3, linewidth=1)
        panel.plot(list(held_out), list(held_out.values()), color=colour, label=name)
        parts = [key for key in log[-1] if key.endswith("_loss") and not key.startswith("val_")]  # of a sum
        for key, dashes in zip(parts, itertools.cycle(["--", ":", "-."])):
            points = [(line["step"], line[key]) for line in log if line.get(key) is not None]
            title = name and key.removesuffix("_loss")
            panel.plot(*zip(*points, strict=True), color=colour, alpha=0.5, linewidth=1, ls=dashes, label=title)
        known = training | held_out
        nearest = [min((abs(step - day.reached.step), step) for step in known)[1] for day in run.days.values()]
        panel.plot(nearest, [known[step] for step in nearest], "x", color=colour)
