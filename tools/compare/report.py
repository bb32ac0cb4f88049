"""A study's report: the verdict, the paper's Table 1, and what a reader needs to trust them."""

import importlib.util
import operator
import statistics
import time
from collections.abc import Sequence
from pathlib import Path

import torch

from extras.spreadsheets import as_csv
from support.checkpoint import Checkpoint, new_encoder
from support.cli import UserError, note
from support.files import make_folder, write_text
from support.runtime import Runtime
from tools.compare import evidence, figures, tables, verdict
from tools.compare.study import OTHER_DATA, Arm, gather, scores

LEGEND = (
    "Best dev scores: the mean (and standard deviation) over all seeds, which are counted as pretraining x "
    "fine-tuning. `*` is the best of its size and the baselines, if that beats the majority class. `~` is not "
    "significantly different from the best: the 95% interval of their difference holds 0. The intervals hold for all "
    "pairs of a column at once."
)
GAINS_LEGEND = (
    "Points above the model that each started from: that of `--init`, or else the same size and architecture with no "
    "pretraining. `~` is not a significant gain or loss, and `?` rests on one seed."
)
SEARCH_LEGEND = (
    "Each rate was tried with the first seed. In pretraining it is scored by the held-out loss after a share of the "
    "budget, and in fine-tuning on a slice of the train set."
)
CAPTION = (
    r"Dev scores: the mean over seeds, with the standard deviation. \textbf{Bold} is the best of its size, if that "
    r"beats the majority class. $\dagger$ is not significantly different from the best: the 95\% interval of their "
    r"difference holds 0. It is Tukey's for the column, paired on the dev examples, over pretraining seeds."
)
ONE_SEED_CAPTION = " For a row with one pretraining seed, the interval leaves out the variation between pretrainings."
# How each file shows that it is an earlier report's.
MARKS = {"report.md": "Best dev scores: the mean", "leads.csv": r"\AScore,Size,", "scores.tex": r"\A% Needs .usepack"}
MARKS |= dict.fromkeys(["table1.csv", "table1.tex", "seeds.csv"], r"\A(.*\n.hline\n)?Size(,| & )Pretraining")
LATENCY_LENGTH = 128
ROUNDS = 15


def write(out: Path, folders: Sequence[Path], objectives: Sequence[str] = ()) -> str:
    """Write the report's files into `out`, and return its text. `objectives` say where users' files are now."""
    arms, left_out = gather(folders, objectives)
    if not arms:
        raise UserError(f"no finished run under {out / 'runs'}; name run folders with --runs")
    make_folder(out)
    columns = tables.columns_of(arms)
    headlines = tables.headlines(columns)
    lines = tables.table(arms, columns)
    caption = CAPTION + ONE_SEED_CAPTION if any(len(arm.runs) == 1 for arm in arms) else CAPTION
    if any(OTHER_DATA in tasks[0] for tasks in columns.values()):
        caption += f" Where a task has several columns: {verdict.DIFFERENT_DATA}"
    files = {
        "table1.csv": as_csv(tables.unrounded(arms, columns), lineterminator="\n"),
        "table1.tex": tables.as_latex(lines),
        "scores.tex": tables.as_booktabs([line[: 2 + len(columns)] for line in lines], caption),
        "leads.csv": as_csv(tables.every_pair(arms, columns), lineterminator="\n"),
        "seeds.csv": as_csv(tables.every_seed(arms), lineterminator="\n"),
    }
    for name, text in files.items():
        write_text(out / name, text)

    pictures = []
    if importlib.util.find_spec("matplotlib"):
        pictures = figures.draw(out, arms, columns, headlines)
    else:
        note("the figures need an extra: pip install matplotlib, then repeat with --report-only")

    sections = ["# Results", verdict.write(arms, headlines), *verdict.other_code(arms)]
    sections.append(f"{tables.as_markdown(lines)}\n{LEGEND}")
    searches = tables.searches(arms)
    if at_edge := [f"`{name}` ({what})" for _, name, what, chosen, *_ in searches if tables.AT_EDGE in chosen]:
        left_out.append(f"The best rate is at the edge of its grid for {verdict.listed(at_edge)}. Widen the grid.")
    if unmatched := [verdict.named(arm) for arm in arms if arm.runs and not tables.control_of(arm, arms)]:
        left_out.append(
            f"There is no gain for {verdict.listed(unmatched)}, since the first weights have no score here."
        )
    if notes := dict.fromkeys([*verdict.cautions(arms), *left_out]):
        sections.append("\n".join(f"- {line}" for line in notes))
    if leads := tables.gains(arms, columns):
        sections.append(f"## Gain from pretraining\n\n{tables.as_markdown(leads)}\n{GAINS_LEGEND}")
    if searches:
        sections.append(f"## Learning rates\n\n{tables.as_markdown(searches)}\n{SEARCH_LEGEND}")
    if headlines and (sizes := pareto_section(arms, *next(iter(headlines.items())))):
        sections.append(sizes)
    text = "\n\n".join(sections)
    images = "\n".join(f"![{name}]({name}.png)" for name in pictures)
    write_text(out / "report.md", f"{text}\n\n{images}\n")
    written = ", ".join(["report.md", *files])
    if pictures:
        written += f", and as .png and .pdf: {', '.join(pictures)}"
    return f"\n{text}\n\nIn {out}: {written}"


# For a study of several sizes: which are worth their parameters and their latency.


def on_front(points: Sequence[Sequence[float]]) -> list[bool]:
    """For each point of costs, whether no other is as low in all of them and lower in one."""
    return [not any(other != point and all(map(operator.le, other, point)) for other in points) for point in points]


@torch.no_grad()
def measure(sources: Sequence[Checkpoint], runtime: Runtime) -> list[tuple[int, float]]:
    """Each encoder's parameters, and its median milliseconds for one sequence. Equal shapes are timed once."""
    shapes = [(source.arch, source.config) for source in sources]
    encoders = {shape: new_encoder(*shape).to(runtime.device).eval() for shape in dict.fromkeys(shapes)}
    length = min(LATENCY_LENGTH, *(source.config.max_length for source in sources))
    ids = torch.arange(length, device=runtime.device)[None] % 5
    mask = torch.ones(1, length, dtype=torch.bool)
    times = {shape: list[float]() for shape in encoders}
    for _ in range(ROUNDS):
        for shape, encoder in encoders.items():
            start = time.perf_counter()
            with runtime.autocast():
                encoder(ids, mask)
            runtime.wait_for_device()
            times[shape].append(1000 * (time.perf_counter() - start))
    return [(sum(p.numel() for p in encoders[s].parameters()), statistics.median(times[s])) for s in shapes]


def pareto_section(arms: Sequence[Arm], heading: str, tasks: Sequence[str]) -> str:
    """Empty if all pretrained arms are of one size."""
    arms = [arm for arm in arms if arm.runs and arm.runs[0].final.shape and len(evidence.replicates(arm, tasks))]
    if len({arm.size for arm in arms}) < 2:
        return ""
    runtime = Runtime()
    costs = measure([shape for arm in arms if (shape := arm.runs[0].final.shape)], runtime)
    means = [statistics.fmean(scores(arm.jobs, tasks)) for arm in arms]
    front = on_front([(-mean, *cost) for mean, cost in zip(means, costs, strict=True)])
    lines = [["Size", "Pretraining", heading, "Parameters", "Latency (ms)", "Pareto front"]]
    for arm, mean, (parameters, latency), is_on in zip(arms, means, costs, front, strict=True):
        lines.append([arm.size, arm.name, f"{mean:.1f}", f"{parameters:,}", f"{latency:.2f}", "yes" if is_on else ""])
    return f"## Sizes\n\n{tables.as_markdown(lines)}\n" + (
        "A row is on the Pareto front if no other matches it in score, parameters and latency and beats it in one. "
        f"Latency is the encoder's on one sequence of {LATENCY_LENGTH} tokens, the median of {ROUNDS} interleaved "
        f"turns, measured for this report on {runtime.hardware()}."
    )
