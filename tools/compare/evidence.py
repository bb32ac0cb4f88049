"""Is a lead more than luck? Its 95% interval allows for two kinds, whose margins add in quadrature:

- In the seeds. Three seeds say little about their variance, so that is pooled over the arms that are compared.
- In the choice of scored examples. Those are dealt into groups, and the difference between the arms is taken again with
  each group left out (the jackknife). Both arms lose the same examples, so what is hard for both cancels.

A score's swings are how it changes as each group is left out. A replicate is the score, and then the score without
each group.
"""

import functools
import json
import math
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from extras.finetuning.kinds import KINDS
from finetune import TASKS, Classes, Scores
from support import trivial
from support.files import Record
from tools.probe import PROBES

GROUPS = 40
CONFIDENCE = 0.95
ERRATIC = 3  # see seed_variance
Scorer = Callable[[np.ndarray], float]  # of a mask of the examples that count


class Lead(NamedTuple):
    points: float
    margin: float

    @property
    def is_clear(self) -> bool:
        return abs(self.points) > self.margin + 1e-9


def lead(one: np.ndarray, other: np.ndarray, arms: Collection[np.ndarray] = ()) -> Lead:
    """Of the mean of one arm's replicates over that of the other's. `arms` has those of all that are compared."""
    arms = arms if len(arms) > 1 else [one, other]
    differences = one.mean(0) - other.mean(0)
    by_examples = jackknife(differences)
    for arm in (one, other):
        if len(arm) > 1:  # which examples a seed happens to get right is in both variances, and must count once
            by_examples -= jackknife(arm - arm.mean(0)) / len(arm) / (len(arm) - 1)
    by_seeds = seed_variance(one, arms) + seed_variance(other, arms)
    seed_margin = tukey(len(arms), freedom_of(arms)) * math.sqrt(by_seeds)
    example_margin = tukey(len(arms), GROUPS - 1) * math.sqrt(max(0.0, by_examples))
    return Lead(float(differences[0]), math.hypot(seed_margin, example_margin))


def margin_of_mean(own: np.ndarray, arms: Collection[np.ndarray]) -> float:
    """Of one arm's 95% interval, over its seeds alone."""
    return tukey(2, freedom_of(arms)) * math.sqrt(seed_variance(own, arms))


def seed_variance(own: np.ndarray, arms: Collection[np.ndarray]) -> float:
    """Of an arm's mean. It is pooled, unless the arm's seeds vary over ERRATIC times as much as the other arms'.

    The excess then counts ERRATIC times, since it rests on those few seeds alone.
    """
    variance = pooled(arms)
    others = [arm for arm in arms if arm is not own and len(arm) > 1]
    if others:
        variance = max(variance, ERRATIC * (pooled([own]) - ERRATIC * pooled(others)))
    return variance / len(own)


def pooled(arms: Collection[np.ndarray]) -> float:
    return sum(len(arm) * arm[:, 0].var() for arm in arms) / freedom_of(arms)


def freedom_of(arms: Collection[np.ndarray]) -> int:
    return max(1, sum(len(arm) - 1 for arm in arms))


def jackknife(replicates: np.ndarray) -> float:
    """The variance of a score over choices of examples. Of several scores, the sum of theirs."""
    return (GROUPS - 1) * float(replicates[..., 1:].var(-1).sum())


@functools.cache
def tukey(arms: int, freedom: int) -> float:
    """What the largest |t| among all pairs of equal arms stays below, with CONFIDENCE. For two arms, Student's."""
    lowest = torch.linspace(-7, 7, 281, dtype=torch.float64)  # of the arms' means, in their true deviation
    widths = torch.linspace(0, 12, 601, dtype=torch.float64)
    is_within = torch.special.ndtr(lowest + widths[:, None]) - torch.special.ndtr(lowest)
    range_below = (arms * is_within ** (arms - 1) @ (-(lowest**2) / 2).softmax(0)).numpy()  # each of the widths

    estimates = torch.linspace(-12, 2, 1401, dtype=torch.float64).exp()  # of that deviation
    chances = (freedom * (estimates.log() - estimates**2 / 2)).softmax(0).numpy()  # by the chi distribution
    limits = np.geomspace(1.9, 100, 400)
    covered = [np.interp(limit * math.sqrt(2) * estimates.numpy(), widths, range_below) @ chances for limit in limits]
    return float(np.interp(CONFIDENCE, covered, limits))


def replicate(score: float, swings: np.ndarray | None) -> np.ndarray:
    return score + np.append(0, np.zeros(GROUPS) if swings is None else swings)


def swings_of(score_of: Scorer, passages: Sequence[object]) -> np.ndarray:
    """`passages` has one for each example. Examples that share one are not independent, so they share a group."""
    _, passage = np.unique(np.array(passages), return_inverse=True)
    group = np.random.default_rng(0).permutation(passage.max() + 1)[passage] % GROUPS
    whole = score_of(group >= 0)
    return np.array([score_of(group != left) - whole if (group != left).any() else 0 for left in range(GROUPS)])


# From a stored job, which is at `path`, to its swings and to the scores that need no model.


def swings(job: Record, path: Path, seed: int | None, split: str = "dev") -> np.ndarray | None:
    if job["task"] in PROBES:  # sentences are the examples, since the words of one are not independent
        return swings_of(probe_scorer(job, "hits"), range(len(job["words"][job["task"]])))
    lines = scored_lines(path, seed, split)
    return swings_of(scorer(job, lines), [line.get("passage", n) for n, line in enumerate(lines)]) if lines else None


def floors(job: Record, path: Path, split: str) -> dict[str, float]:
    """Where the job has stored no trivial predictor's score, the best class is found from its predictions."""
    if job["task"] in PROBES:
        every = np.full(len(job["words"][job["task"]]), True)
        guessers = {"the majority class": "majority", "each word's most frequent tag": "frequent"}
        return {name: probe_scorer(job, guesser)(every) for name, guesser in guessers.items()}
    if stored := job.get("trivial", {}).get(split):
        return {stored["name"]: stored["score"]}
    lines = scored_lines(path, job["runs"][0]["seed"], split)
    if not lines or not isinstance(lines[0].get("label"), str):
        return {}
    name, tries = trivial.majority([line["label"] for line in lines])
    scorers = [scorer(job, [line | {"prediction": label} for line in lines]) for label, *_ in tries]
    return {name: max(score_of(np.full(len(lines), True)) for score_of in scorers)}


def probe_scorer(job: Record, guesser: str) -> Scorer:
    hits, words = (np.array(job[key][job["task"]]) for key in (guesser, "words"))
    return lambda kept: 100 * hits[kept].sum() / max(1, words[kept].sum())


def scored_lines(path: Path, seed: int | None, split: str) -> list[Record]:
    """Those that the score is over: labelled, and with a text that is not in training."""
    path = path / f"seed{seed}" / f"{split}.jsonl"
    lines = map(json.loads, path.read_bytes().splitlines()) if path.exists() else []
    return [line for line in lines if ("score" in line or line["label"] is not None) and not line.get("seen")]


def scorer(job: Record, lines: Sequence[Record]) -> Scorer:
    if "score" in lines[0]:  # the task's score is their mean
        scores = np.array([line["score"] for line in lines])
        return lambda kept: 100 * scores[kept].mean()
    task = TASKS.get(job["task"])
    sides = [[line[key] for line in lines] for key in ("prediction", "label")]
    if isinstance(lines[0]["label"], str):
        numbers = {name: n for n, name in enumerate(task.classes if task else sorted(set().union(*sides)))}
        sides = [[numbers[name] for name in side] for side in sides]
    ours, true = (np.fromiter(side, object) if isinstance(side[0], list) else np.array(side) for side in sides)
    kind = (Classes if task.classes else Scores) if task else KINDS[job.get("kind", "class")]
    return lambda kept: kind.score(job["metric"], ours[kept], true[kept])
