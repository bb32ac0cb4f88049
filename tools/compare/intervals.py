"""How far apart two rows are, with a 95% interval. Luck enters twice, and the two margins add in quadrature.

- In the seeds. That margin is Welch's, over each row's replicates.
- In the choice of dev examples. Those are dealt into groups, and the difference between the rows is taken again with
  each group left out (the jackknife). Both rows lose the same examples, so what is hard for both cancels.

A replicate is an array: its score, and then its score without each of the groups.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

GROUPS = 40
CONFIDENCE = 0.95


class Lead(NamedTuple):
    points: float
    margin: float

    @property
    def is_clear(self) -> bool:
        return abs(self.points) > self.margin + 1e-9


def replicate(score_of: Callable[[np.ndarray], float], examples: int) -> np.ndarray:
    """`score_of` takes a mask of the examples that count."""
    group = np.random.default_rng(0).permutation(examples) % GROUPS
    masks = [group != number for number in range(-1, GROUPS)]
    return np.array([score_of(mask if mask.any() else masks[0]) for mask in masks])


def lead(one: np.ndarray, other: np.ndarray) -> Lead:
    """Of the mean of one row's replicates over that of the other's."""
    differences = one.mean(0) - other.mean(0)
    dev_margin = student_t(GROUPS - 1) * math.sqrt((GROUPS - 1) * differences[1:].var())

    seed_margin = 0.0
    spreads = [(row[:, 0].var(ddof=1) / len(row), len(row) - 1) for row in (one, other) if len(row) > 1]
    if (variance := sum(own for own, _ in spreads)) > 1e-18:
        freedom = variance**2 / sum(own**2 / degrees for own, degrees in spreads)
        seed_margin = student_t(freedom) * math.sqrt(variance)
    return Lead(float(differences[0]), math.hypot(dev_margin, seed_margin))


def student_t(freedom: float) -> float:
    """What |t| stays below with CONFIDENCE. If t = sqrt(freedom) tan(a), then a has the density cos^(freedom - 1)."""
    edges = np.linspace(0, math.pi / 2, 4001)
    mass = np.cos((edges[:-1] + edges[1:]) / 2) ** (freedom - 1)
    angle = np.interp(CONFIDENCE, mass.cumsum() / mass.sum(), edges[1:])
    return math.sqrt(freedom) * math.tan(angle)
