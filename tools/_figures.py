"""A study's pictures: each seed's score, scores by epoch and day (the paper's Figures 2 and 6), and losses (3 to 5)."""

import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from support.files import replacing
from support.pretraining.run_folder import read_log
from support.results import GLUE, deviation
from tools._study import Row, scores


def draw(out: Path, rows: Sequence[Row], columns: dict[str, list[str]]) -> list[str]:
    """Returns the names of the files."""
    sizes = list(dict.fromkeys(row.size for row in rows if row.runs))
    pictures = {
        f"loss-{size}.png": loss_curves([row for row in rows if row.runs and row.size == size]) for size in sizes
    }
    kinds = {
        "glue" if tasks[0] in GLUE else tasks[0]: heading for heading, tasks in columns.items()
    }  # the mean is last
    for kind, heading in kinds.items() if sizes else ():
        pictures[f"scores-{kind}.png"] = score_curves(rows, sizes, heading, columns[heading])
    if columns:
        pictures["seeds.png"] = seed_dots(rows, columns)
    for name, figure in pictures.items():
        with replacing(out / name) as file:
            figure.savefig(file, format="png", dpi=110)
    return list(pictures)


def panels(down: int, across: int, used: int, **sharing: Any) -> tuple[Any, Any]:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(max(6.5, 4.4 * across), 3.4 * down + 0.4), layout="constrained")
    axes = figure.subplots(down, across, squeeze=False, **sharing)
    for panel in axes.flat[used:]:
        panel.set_visible(False)
    return figure, axes


def label(row: Row) -> str:
    return row.name.replace("$", r"\$")


def seed_dots(rows: Sequence[Row], columns: dict[str, list[str]]) -> Any:
    """A panel for each column of the table, and in it a line for each row."""
    across = min(5, len(columns))
    down = -(-len(columns) // across)
    figure, axes = panels(down, across, len(columns), sharey=True)
    figure.set_size_inches(3.2 + 2 * max(2, across), 0.5 + down * (0.8 + 0.28 * len(rows)))
    figure.suptitle("Best dev scores: a dot for each seed, a bar for their mean", fontsize="medium")
    for panel, (heading, tasks) in zip(axes.flat, columns.items(), strict=False):
        for place, row in enumerate(rows):
            if values := scores(row.jobs, tasks):
                colour = "C0" if row.runs else "C1" if row.size == "other" else "C7"
                panel.plot(values, [place] * len(values), "o", color=colour, alpha=0.55, markersize=5)
                panel.plot(statistics.fmean(values), place, "|", color="black", markersize=11)
        panel.set_title(heading)
        panel.grid(alpha=0.25)
    has_several = len({row.size for row in rows if row.runs}) > 1
    names = [f"{row.size}: " * (has_several and row.size != "other") + label(row) for row in rows]
    axes[0, 0].set_yticks(range(len(rows)), names)
    axes[0, 0].set_ylim(len(rows) - 0.5, -0.5)
    return figure


def score_curves(rows: Sequence[Row], sizes: Sequence[str], heading: str, tasks: Sequence[str]) -> Any:
    """Scores by epoch, and below them by day if several were fine-tuned. Rows we did not pretrain are level lines."""
    curves = [points_of(row, tasks) for row in rows]
    down = 2 if any(len(points) > 1 for points in curves) else 1
    figure, axes = panels(down, len(sizes), down * len(sizes), sharey=True)
    figure.set_figheight(figure.get_figheight() + 1.2)  # for the legend
    pretrained, level = (list(dict.fromkeys(r.name for r in rows if bool(r.runs) == has)) for has in (True, False))
    for column, size in zip(axes.T, sizes, strict=True):
        for row, points in zip(rows, curves, strict=True):
            for axis, panel in enumerate(column if row.size in (size, "other") else ()):
                if points:
                    *places, means, spreads = zip(*points, strict=True)
                    number = pretrained.index(row.name)
                    style = {"color": f"C{number % 10}", "marker": "os^D"[number // 10 % 4], "capsize": 3}
                    panel.errorbar(places[axis], means, spreads, label=label(row), **style)
                elif values := scores(row.jobs, tasks):
                    dashes = ("--", ":", "-.", "-")[level.index(row.name) % 4]
                    panel.axhline(statistics.fmean(values), color="0.3", ls=dashes, linewidth=1, label=label(row))
        column[0].set(title=size, xlabel="epochs of pretraining", ylabel=heading, xlim=(0, None))
        for by_day in column[1:]:
            by_day.set(xlabel="day", ylabel=heading, xlim=(0, None))
            by_day.locator_params(axis="x", integer=True)
    entries = {name: line for panel in axes[0] for line, name in zip(*panel.get_legend_handles_labels(), strict=True)}
    figure.legend(entries.values(), entries, loc="outside lower center", ncols=2, fontsize="small", frameon=False)
    return figure


def points_of(row: Row, tasks: Sequence[str]) -> list[tuple[float, int, float, float]]:
    """The epoch, day, mean and deviation of each day that was fine-tuned."""
    points = []
    for day in sorted({day for run in row.runs for day in run.days}):
        records = [run.days[day] for run in row.runs if day in run.days]
        if values := scores([record["jobs"] for record in records], tasks):
            epoch = statistics.fmean(record["epoch"] for record in records)
            points.append((epoch, day, statistics.fmean(values), deviation(values) or 0))
    return points


def loss_curves(rows: Sequence[Row]) -> Any:
    """A panel for each objective, since their losses are on different scales."""
    objectives = list(dict.fromkeys(row.runs[0].config["settings"]["objective"] for row in rows))
    across = min(3, len(objectives))
    figure, axes = panels(-(-len(objectives) // across), across, len(objectives))
    figure.suptitle(f"Size {rows[0].size}: training loss (faint) and held-out loss; x marks a day", fontsize="medium")
    for panel, objective in zip(axes.flat, objectives, strict=False):
        for number, row in enumerate(row for row in rows if row.runs[0].config["settings"]["objective"] == objective):
            colour = f"C{number % 10}"
            for run in row.runs:
                log = read_log(run.folder)
                training, held_out = (
                    {s["step"]: s[key] for s in log if s.get(key) is not None} for key in ("loss", "val_loss")
                )
                panel.plot(list(training), list(training.values()), color=colour, alpha=0.3, linewidth=1)
                name = label(row) if run is row.runs[0] else None
                panel.plot(list(held_out), list(held_out.values()), color=colour, label=name)
                known = training | held_out
                days = [min((abs(step - day["step"]), step) for step in known)[1] for day in run.days.values()]
                panel.plot(days, [known[step] for step in days], "x", color=colour)
        panel.set(title=objective, xlabel="step", ylabel="loss", xlim=(0, None))
        panel.legend(fontsize="small", frameon=False)
    return figure
