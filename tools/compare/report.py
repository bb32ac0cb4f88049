"""A study's report: the verdict, the paper's Table 1, and what a reader needs to trust them."""

import importlib.util
import itertools
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from extras.finetuning.spreadsheets import as_csv
from support.cli import UserError, note
from support.files import make_folder, write_text
from support.runtime import Runtime
from tools.compare import costs, figures, tables, verdict
from tools.compare.ladder import Ladder
from tools.compare.study import Study, read
from tools.compare.tables import Lines

LEGEND = (
    "Best dev scores: the mean (and standard deviation) over all seeds. Seeds of 3 x 5 are three of pretraining, each "
    "fine-tuned five times. An arm is one configuration. `*` marks the best arm of its size, baselines included, if "
    "that beats the column's first trivial score. `~` marks an arm that is not significantly different from the best."
)
GAINS_LEGEND = (
    "Points above the model that each started from: that of `--init`, or else the same encoder with no pretraining. "
    "Here `~` marks a gain or loss that is not significant, and `?` one that rests on one seed."
)
RATES_LEGEND = "Peak rates. Unless given or searched for, that of a fine-tuning follows the model and the task's size."
SEARCH_LEGEND = "A trial is scored by the held-out loss in pretraining, and on a slice of the train set in fine-tuning."
SIZES_LEGEND = (
    "An arm is on the Pareto front if no other matches it in score, parameters and latency and beats it in one. "
    f"Latency is the encoder's median on one sequence of {costs.LATENCY_LENGTH} tokens, on "
)
CAPTION = (
    r"The mean over seeds (pretraining $\times$ fine-tuning), with the standard deviation. \textbf{Bold} is the best "
    r"of its size, if that beats the trivial predictor. $\dagger$ is not significantly different from the best: the "
    r"95\% interval of their difference holds 0. It is Tukey's for the column, paired on the dev examples."
)
# How each file shows that it is an earlier report's.
MARKS = {"report.md": "Best dev scores: the mean", "scores.tex": r"\A% Needs .usepack"}
MARKS |= dict.fromkeys(["leads.csv", "scaling.csv"], r"\AScore,Size,")
MARKS |= dict.fromkeys(["table1.csv", "table1.tex", "seeds.csv"], r"\A(.*\n.hline\n)?Size(,| & )Pretraining")


def write(out: Path, folders: Sequence[Path], objectives: Sequence[str] = ()) -> str:
    """Write the report's files into `out`, and return its text. `objectives` say where users' files are now."""
    study = read(folders, objectives)
    if not study.arms:
        raise UserError(f"no finished run under {out / 'runs'}; name run folders with --runs")
    make_folder(out)
    ladder = Ladder(study)
    scores = {comparison.title: tables.scores(comparison, study.columns) for comparison in study.comparisons}
    doubts = list(dict.fromkeys([*verdict.cautions(study), *verdict.cautions_on_runs(study), *study.notes]))

    metrics = [f"{name}: {one[0].metric.replace('_', ' ')}" for name, one in study.columns.items() if len(one) == 1]
    caption = " ".join([tables.escaped(f"Dev scores ({'; '.join(metrics)})."), CAPTION])
    files = {"table1.tex": tables.as_latex(scores), "scores.tex": tables.as_booktabs(scores, caption)}
    files["scores.tex"] += "".join(f"% {' '.join(doubt.split())}\n" for doubt in doubts)
    lines = {"table1": tables.unrounded(study), "leads": tables.every_pair(study), "seeds": tables.every_seed(study)}
    if ladder.rungs:
        lines["scaling"] = ladder.table(study.columns)
    files |= {f"{name}.csv": as_csv(own, lineterminator="\n") for name, own in lines.items()}
    for name, text in files.items():
        write_text(out / name, text)

    pictures = []
    if importlib.util.find_spec("matplotlib"):
        pictures = figures.draw(out, study, ladder)
    else:
        note("the figures need an extra: pip install matplotlib, then repeat with --report-only")
    text = "\n\n".join(filter(None, sections(study, ladder, scores, doubts)))
    images = "\n".join(f"![{name}]({name}.png)" for name in pictures)
    write_text(out / "report.md", f"{text}\n\n{images}\n")
    drawn = f", and as .png and .pdf: {', '.join(pictures)}" if pictures else ""
    return f"\n{text}\n\nIn {out}: report.md, {', '.join(files)}{drawn}"


def sections(study: Study, ladder: Ladder, scores: dict[str, Lines], doubts: list[str]) -> Iterator[str]:
    yield "# Results"
    yield "\n".join(verdict.verdicts(study)) or "Nothing has been scored yet: add --tasks or --probe."
    if findings := "\n".join(ladder.findings(study.headlines)):
        yield f"## Across budgets\n\n{findings}"
    yield from dict.fromkeys(verdict.old_scores(study))
    for title, lines in scores.items():
        yield f"## Scores{title and ': '}{title}\n\n{tables.as_markdown(lines)}".rstrip()
    yield LEGEND

    searches = tables.searches(study)
    if at_edge := [f"`{name}` ({what})" for _, name, what, chosen, *_ in searches if tables.AT_EDGE in chosen]:
        doubts.append(f"The best rate is at the edge of its grid for {verdict.in_words(at_edge)}. Widen the grid.")
    yield "\n".join(f"- {line}" for line in doubts)
    yield section("Gain from pretraining", tables.gains(study), GAINS_LEGEND)
    yield section("Learning rates", tables.learning_rates(study), RATES_LEGEND)
    yield section("Searches", searches, SEARCH_LEGEND)
    yield from pareto_fronts(study)


def section(heading: str, lines: Lines, legend: str) -> str:
    """Empty if the table has only its header."""
    return f"## {heading}\n\n{tables.as_markdown(lines)}\n{legend}" if lines[1:] else ""


def pareto_fronts(study: Study) -> Iterator[str]:
    """For each comparison of several sizes: which are worth their parameters and latency, by the first headline."""
    for comparison, (heading, column) in itertools.product(study.comparisons, list(study.headlines.items())[:1]):
        arms = [arm for arm in comparison.arms if arm.runs and arm.runs[0].weights.exists() and arm.scores(column)]
        if len({arm.size for arm in arms}) < 2:
            continue
        runtime = Runtime("cuda" if torch.cuda.is_available() else "cpu")
        measured = costs.in_use([arm.runs[0] for arm in arms], runtime)
        points = [(-statistics.fmean(arm.scores(column)), *cost) for arm, cost in zip(arms, measured, strict=True)]
        lines = [[*tables.NAMES, heading, "Parameters", "Latency (ms)", "Pareto front"]]
        for arm, (loss, parameters, latency), is_on in zip(arms, points, costs.on_front(points), strict=True):
            lines.append([arm.size, arm.label, f"{-loss:.1f}", f"{parameters:,}", f"{latency:.2f}", "yes" * is_on])
        yield section("Sizes", lines, SIZES_LEGEND + runtime.hardware())
