"""Which row is best in a column, and which cannot be told from it: as marks, and in plain sentences."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tools.compare import evidence
from tools.compare.intervals import Lead, lead
from tools.compare.study import Row, scores

Columns = dict[str, list[str]]  # a heading, and the tasks that it averages
BEST = "*"
NOT_TOLD_APART = "~"


class Standing(NamedTuple):
    """Of the rows of one size, in one column."""

    top: Row
    score: float
    leads: list[tuple[Row, Lead]]  # of `top` over each other row, the closest first
    over_majority: Lead | None

    @property
    def has_a_best(self) -> bool:
        return self.over_majority is None or self.over_majority.points > 1e-9

    def mark(self, row: Row) -> str:
        if not self.leads or not self.has_a_best:
            return ""
        behind = next((gap for other, gap in self.leads if other is row), None)
        if behind is None or behind.points < 1e-9:
            return BEST
        return "" if behind.is_clear else NOT_TOLD_APART


def ranked(rows: Sequence[Row], tasks: Sequence[str]) -> list[tuple[Row, np.ndarray]]:
    """The rows that have a score, each with its replicates, the highest first."""
    scored = [(row, evidence.replicates(row, tasks)) for row in rows if scores(row.jobs, tasks)]
    return sorted(scored, key=lambda pair: -pair[1][:, 0].mean())


def standing(rows: Sequence[Row], size: str, tasks: Sequence[str]) -> Standing | None:
    rivals = ranked([row for row in rows if row.size == size], tasks)
    if not rivals:
        return None
    (top, own), *others = rivals
    majority = evidence.majority(top.jobs, tasks)
    over_majority = None if majority is None else lead(own, majority[None])
    return Standing(top, float(own[:, 0].mean()), [(row, lead(own, theirs)) for row, theirs in others], over_majority)


def listed(names: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def named(row: Row) -> str:
    return f"`` {row.name} ``" if "`" in row.name else f"`{row.name}`"


def judgement(found: Standing) -> str:
    top = named(found.top)
    if found.over_majority and not found.has_a_best:
        majority = found.score - found.over_majority.points
        return f"no row beats the majority class, which scores {majority:z.1f}, so none is best."
    if not found.leads:
        sentences = [f"{top} is the only row, with {found.score:.1f}."]
    else:
        second, (points, margin) = found.leads[0]
        close = [named(row) for row, gap in found.leads if not gap.is_clear]
        sentences = [
            f"{top} {'scores highest' if close else 'is best'} with {found.score:.1f}, {points:.1f} points ahead of "
            f"{named(second)} (95% interval {points - margin:z.1f} to {points + margin:.1f}).",
            f"It cannot be told from {listed(close)}." if close else "Every other row is clearly behind it.",
        ]
    if found.over_majority and not found.over_majority.is_clear:
        sentences.append("It is not clearly above the majority class.")
    return " ".join(sentences)


def write(rows: Sequence[Row], headlines: Columns) -> str:
    """A line for each size and headline, and then what the intervals leave out."""
    sizes = list(dict.fromkeys(row.size for row in rows if row.runs)) or ["other"]
    lines = []
    for size in sizes:
        for heading, tasks in headlines.items():
            if found := standing(rows, size, tasks):
                subject = f"{heading}, size {size}" if len(sizes) > 1 else heading
                lines.append(f"- **{subject}:** {judgement(found)}")
    if not lines:
        return "Nothing has been scored yet: add --tasks or --probe."
    return "\n\n".join(filter(None, ["\n".join(lines), left_out(rows, headlines)]))


def left_out(rows: Sequence[Row], headlines: Columns) -> str:
    sentences = []
    pretrained = [row for row in rows if row.runs]
    lone = [row for row in pretrained if any(scoring_runs(row, tasks) == 1 for tasks in headlines.values())]
    if lone:
        which = "Each row has" if len(lone) == len(pretrained) else f"{listed([named(row) for row in lone])}: there is"
        sentences.append(
            f"{which} one pretraining seed, so the intervals leave out the luck of pretraining, and another seed "
            "may change the order. Add `--pretrain-seeds 1 2 3`."
        )
    runs = [run for row in rows for jobs in row.jobs for job in jobs.values() for run in job["runs"]]
    if any(run.get("lacks predictions") for run in runs):
        sentences.append("Some scores have no `dev.jsonl`, so their intervals leave out the luck of the dev examples.")
    return " ".join(sentences)


def scoring_runs(row: Row, tasks: Sequence[str]) -> int:
    return sum(bool(scores([jobs], tasks)) for jobs in row.jobs)
