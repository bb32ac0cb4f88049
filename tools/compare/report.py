"""A study's report: the verdict, the paper's Table 1, what a reader needs to trust them, and how to ship the best."""

import importlib.util
import itertools
import re
import statistics
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import torch

from extras.finetuning.spreadsheets import as_csv
from support.cli import UserError, note
from support.files import make_folder, write_text
from support.runtime import Runtime
from tools.compare import costs, figures, shipping, tables, verdict
from tools.compare.ladder import Ladder
from tools.compare.study import Study, metric_of, read, with_split
from tools.compare.tables import Lines

# A legend has those of its sentences whose pattern is found in a cell of its table.
LEGEND = {
    "": "The mean (and standard deviation) over the seeds.",
    r"\(test\)$": "Dev picked the weights for a test score.",
    r"^\d+ x \d": "Seeds are those of pretraining x those of fine-tuning.",
    r"\d\)? \*$": "`*` is the best of its size.",
    r"\d\)? ~$": "`~` is not significantly different from the best.",
}
GAINS_LEGEND = {
    "": "Points above the model that each arm started from.",
    " ~$": "`~` is not significant.",
    r" \?$": "`?` rests on one seed.",
}
SEARCH_LEGEND = {
    "": "A trial is scored by the held-out loss in pretraining, and on a slice of the train set in fine-tuning.",
    re.escape(tables.AT_EDGE): "Where the best rate is at the edge of its grid, widen the grid.",
}
SIZES_LEGEND = (
    "An arm is on the Pareto front if no other matches it in score, parameters and latency and beats it in one. "
    f"Latency is the encoder's median on one sequence of {costs.LATENCY_LENGTH} tokens, on "
)
CAPTION = {
    "": r"The mean over seeds, $\pm$ the standard deviation.",
    r"^\d+ x \d": r"Seeds are those of pretraining $\times$ those of fine-tuning.",
    r"\d\)? \*$": r"\textbf{Bold} is the best of its size.",
    r"\d\)? ~$": r"$\dagger$ is not significantly different from the best: the 95\% interval of their difference "
    "holds 0. It is Tukey's for the column, paired on the examples.",
}
# How each file shows that it is an earlier report's.
MARKS = {"report.md": f"Best dev scores: the mean|{re.escape(LEGEND[''])}", "scores.tex": r"\A% Needs .usepack"}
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

    files = {"table1.tex": tables.as_latex(scores), "scores.tex": for_a_paper(study, ladder, scores)}
    files["scores.tex"] += "".join(f"% {' '.join(doubt.split())}\n" for doubt in doubts)
    lines = {"table1": tables.unrounded(study), "leads": tables.every_pair(study), "seeds": tables.every_seed(study)}
    if ladder.rungs:
        lines["scaling"] = ladder.table(study.columns)
    files |= {f"{name}.csv": as_csv(own, lineterminator="\n") for name, own in lines.items()}
    for name, text in files.items():
        write_text(out / name, text)

    captions = {}
    if importlib.util.find_spec("matplotlib"):
        captions = figures.draw(out, study, ladder)
    else:
        note("the figures need an extra: pip install matplotlib, then repeat with --report-only")
    text = paragraphs(*sections(study, ladder, scores, doubts))
    images = [f"![{name}]({name}.png)\n\n{captions[name]}" for name in captions]
    ending = shipping.section(study, out)
    write_text(out / "report.md", paragraphs(text, "## Figures" if images else "", *images, ending) + "\n")
    drawn = f", and as .png and .pdf: {', '.join(captions)}" if captions else ""
    return "\n" + paragraphs(text, f"In {out}: report.md, {', '.join(files)}{drawn}", ending)


def paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def legend(sentences: Mapping[str, str], *shown: Lines) -> str:
    cells = [cell for lines in shown for line in lines for cell in line]
    return " ".join(text for pattern, text in sentences.items() if any(re.search(pattern, cell) for cell in cells))


def for_a_paper(study: Study, ladder: Ladder, scores: dict[str, Lines]) -> str:
    """A ladder's table has its arms by its budgets. Any other comparisons share a table of arms by tasks."""
    found = []
    if ladder.rungs and study.columns:
        own = tables.by_budget(ladder.rungs, study.columns)
        found.append(tables.as_booktabs(own, f"Scores by pretraining budget. {legend(CAPTION, *own.values())}"))
        scores = {one.title: scores[one.title] for one in study.comparisons if one not in ladder.rungs}
    if scores:
        metrics = "; ".join(f"{heading}: {metric_of(column)}" for heading, column in study.columns.items())
        found.append(tables.as_booktabs(scores, f"{tables.escaped(metrics)}. {legend(CAPTION, *scores.values())}"))
    return "".join(found)


def sections(study: Study, ladder: Ladder, scores: dict[str, Lines], doubts: list[str]) -> Iterator[str]:
    """To keep the opening short, the verdicts on probes and on a ladder's smaller budgets stand with their tables."""
    largest = [comparison for comparison in study.comparisons if not ladder.is_outgrown(comparison)]
    yield "# Results"
    yield "\n".join(verdict.verdicts(study.leading, largest)) or "Nothing has been scored yet: add --tasks or --probe."
    yield from dict.fromkeys(verdict.old_scores(study))
    if findings := "\n".join(ladder.findings(study.headlines)):
        yield f"## Across budgets\n\n{findings}"
    for comparison in study.comparisons:
        title = comparison.title
        yield f"## Scores{title and ': '}{title}\n\n{tables.as_markdown(scores[title])}".rstrip()
        told = study.leading if comparison in largest else {}
        others = {heading: column for heading, column in study.headlines.items() if heading not in told}
        yield "\n".join(verdict.verdicts(others, [comparison]))
    yield legend(LEGEND, *scores.values())
    yield "\n".join(f"- {line}" for line in doubts)
    yield section("Gain from pretraining", tables.gains(study), GAINS_LEGEND)
    yield section("Peak learning rates", tables.learning_rates(study), {})
    yield section("Searches", tables.searches(study), SEARCH_LEGEND)
    yield from pareto_fronts(study)


def section(heading: str, lines: Lines, sentences: Mapping[str, str]) -> str:
    """Empty if the table has only its header."""
    return f"## {heading}\n\n{tables.as_markdown(lines)}\n{legend(sentences, lines)}".rstrip() if lines[1:] else ""


def pareto_fronts(study: Study) -> Iterator[str]:
    """For each comparison of several sizes: which are worth their parameters and latency, by the first headline."""
    for comparison, (heading, column) in itertools.product(study.comparisons, list(study.headlines.items())[:1]):
        arms = [arm for arm in comparison.arms if arm.runs and arm.runs[0].weights.exists() and arm.scores(column)]
        if len({arm.size for arm in arms}) < 2:
            continue
        runtime = Runtime("cuda" if torch.cuda.is_available() else "cpu")
        measured = costs.in_use([arm.runs[0] for arm in arms], runtime)
        points = [(-statistics.fmean(arm.scores(column)), *cost) for arm, cost in zip(arms, measured, strict=True)]
        lines = [[*tables.NAMES, with_split(heading, column), "Parameters", "Latency (ms)", "Pareto front"]]
        for arm, (loss, parameters, latency), is_on in zip(arms, points, costs.on_front(points), strict=True):
            lines.append([arm.size, arm.label, f"{-loss:.1f}", f"{parameters:,}", f"{latency:.2f}", "yes" * is_on])
        yield section("Sizes", lines, {"": SIZES_LEGEND + runtime.hardware()})
