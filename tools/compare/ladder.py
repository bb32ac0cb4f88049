"""Score against compute: the arms of a study that were trained at several budgets."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tools.compare import costs, evidence
from tools.compare.study import Arm, Column, Columns, Comparison, Study
from tools.compare.verdict import in_words, named

COSTS = ("Steps", "Seconds", "Tokens", "FLOPs")


class Point(NamedTuple):
    """An arm at one budget."""

    arm: Arm
    rung: Comparison
    costs: dict[str, float]  # by the names of COSTS. The FLOPs are 0 if they are not known
    score: float
    margin: float  # 0 with no second seed


Curve = list[Point]  # from the smallest budget


class Ladder:
    """The most comparisons that differ in their budget alone. A continued run is no whole run, and has no place."""

    def __init__(self, study: Study) -> None:
        groups = defaultdict(list)
        for comparison in study.comparisons:
            first = comparison.arms[0]
            if first.model.terms and not first.runs[0].settings["continue_from"]:
                groups[first.model.terms._replace(budget="")].append(comparison)
        self.rungs: list[Comparison] = max((rungs for rungs in groups.values() if rungs[1:]), key=len, default=[])
        runs = {(arm.size, arm.name): arm.runs[0] for rung in self.rungs for arm in rung.arms if arm.runs}
        self.flops_per_token = {key: costs.flops_per_token(run) for key, run in runs.items()}
        self.levels = list(dict.fromkeys(arm for rung in self.rungs for arm in rung.arms if not arm.runs))

    def is_outgrown(self, comparison: Comparison) -> bool:
        """Whether it is a rung, each of whose arms also has a larger budget."""
        above = self.rungs[self.rungs.index(comparison) + 1 :] if comparison in self.rungs else []
        names = {(arm.size, arm.name) for rung in above for arm in rung.arms}
        return all((arm.size, arm.name) in names for arm in comparison.arms)

    def curves(self, column: Column) -> list[Curve]:
        found = defaultdict(list)
        for rung in self.rungs:
            ranked = rung.ranked(column)
            for arm in (arm for arm in rung.arms if arm.runs and arm in ranked):
                steps, seconds, tokens = map(arm.mean, ["step", "seconds", "tokens"])
                flops = tokens * self.flops_per_token[arm.size, arm.name]
                spent = dict(zip(COSTS, [steps, seconds, tokens, flops], strict=True))
                margin = evidence.margin_of_mean(ranked[arm], ranked.values())
                found[arm.size, arm.name].append(Point(arm, rung, spent, ranked[arm][:, 0].mean(), margin))
        return [sorted(curve, key=lambda point: point.costs["Tokens"]) for curve in found.values()]

    def table(self, columns: Columns) -> Iterator[list[object]]:
        yield ["Score", "Size", "Pretraining", "Budget", *COSTS, "Mean", "Low", "High", "Set"]
        for heading, column in columns.items():
            for arm, _, spent, score, margin in itertools.chain(*self.curves(column)):
                ends = [f"{score + sign * margin:.2f}" if margin else "" for sign in (-1, 1)]
                amounts = [f"{amount:.{0 if amount > 100 else 3}f}" if amount else "" for amount in spent.values()]
                yield [heading, arm.size, arm.name, arm.terms, *amounts, f"{score:.2f}", *ends, column[0].split]

    def findings(self, headlines: Columns) -> Iterator[str]:
        """For each headline and size: whether the order changes, and what budget each arm needs to match the leader."""
        for heading, column in headlines.items():
            by_size = defaultdict(list)
            for curve in sorted(self.curves(column), key=lambda curve: -curve[-1].score):
                if len(curve) > 1:
                    by_size[curve[0].arm.size].append(curve)
            for size, (leader, *others) in by_size.items():
                if others:
                    sentences = [order([leader, *others], column), *(matching(leader, one, column) for one in others)]
                    subject = f"{heading}, size {size}" if len(by_size) > 1 else heading
                    yield f"- **{subject}:** {' '.join(filter(None, sentences))}"


def leads(one: Curve, other: Curve, column: Column) -> dict[str, evidence.Lead]:
    """At each budget that both have."""
    pairs = itertools.product(one, other)
    return {ours.rung.title: lead for ours, theirs in pairs if (lead := ours.rung.lead(ours.arm, theirs.arm, column))}


def order(curves: Sequence[Curve], column: Column) -> str:
    reversals = []
    for one, other in itertools.combinations(curves, 2):
        by_budget = leads(one, other, column)
        ahead = [title for title, lead in by_budget.items() if lead.points > 0]
        behind = [title for title, lead in by_budget.items() if lead.points < 0]
        if ahead and behind:
            is_clear = len({lead.points > 0 for lead in by_budget.values() if lead.is_clear}) == 2
            reversals.append(
                f"{named(one[0].arm)} is behind {named(other[0].arm)} at {in_words(behind)}, and ahead at "
                f"{in_words(ahead)} ({'a significant reversal' if is_clear else 'which may be luck'})"
            )
    return f"The order changes: {'; '.join(reversals)}." if reversals else "The order is the same at every budget."


def matching(leader: Curve, other: Curve, column: Column) -> str:
    """How many times the leader's budget the other needs, at both ends of the scores that both have, if any."""
    ours, theirs = named(other[0].arm), named(leader[0].arm)
    low = max(leader[0].score, other[0].score)
    high = min(leader[-1].score, other[-1].score)
    if low >= high:
        return ""
    cost = "Seconds" if leader[0].arm.runs[0].ended_by == "time" else "Steps"
    ratios = [f"{cost_of(other, score, cost) / cost_of(leader, score, cost):.2g}" for score in (low, high)]
    is_clear = any(lead.is_clear for lead in leads(leader, other, column).values())
    first = f"To score {low:.1f}, {ours} needs {ratios[0]} times the {cost.lower()} of {theirs}"
    second = f", and to score {high:.1f}, {ratios[1]} times" if ratios[1] != ratios[0] else ""
    return f"{first}{second}{'' if is_clear else ', but no budget tells the two apart'}."


def cost_of(curve: Curve, score: float, cost: str) -> float:
    """At which the curve first reaches the score. Between its points it is straight, over the cost's logarithm."""
    after = next(number for number, point in enumerate(curve) if point.score >= score)
    segment = curve[max(0, after - 1) : after + 1]
    return math.exp(np.interp(score, [one.score for one in segment], [math.log(one.costs[cost]) for one in segment]))
