"""What a predictor with no model scores. A fine-tuning that is no better has learnt nothing."""

import math
import statistics
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from support.examples import Example
from support.files import Record


class Guesses(NamedTuple):
    name: str
    predictions: list[list[Any]]  # one or more tries, each with a prediction for every example. The best try counts


def majority(labels: Sequence[Hashable]) -> Guesses:
    """F1 may want the second commonest class."""
    return Guesses("the majority class", [[label for _ in labels] for label, _ in Counter(labels).most_common(2)])


def guesses_for(examples: Sequence[Example]) -> Guesses:
    """By the form of their labels: a class number, a score, or answers."""
    labels = [example.label for example in examples]
    if isinstance(labels[0], int):
        return majority(labels)
    if isinstance(labels[0], float):
        return Guesses("the mean", [[statistics.fmean(labels)] * len(labels)])
    return Guesses("the whole context", [[example.text2 for example in examples]])


def best(
    examples: Sequence[Example],
    scores_of: Callable[[list[Any]], dict[str, float]],
    metric: str,
    guesses: Guesses | None = None,
) -> Record:
    """Its `margin` is about two standard errors, so a lead within that may be the luck of the examples."""
    name, tries = guesses or guesses_for(examples)
    score = max(scores_of(predictions)[metric] for predictions in tries)
    spread = 100 if metric in ("matthews", "spearman") else math.sqrt(score * (100 - score))
    return {"name": name, "score": score, "rows": len(examples), "margin": 2 * spread / math.sqrt(len(examples))}
