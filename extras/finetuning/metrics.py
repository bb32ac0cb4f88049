"""The metrics of tasks of one's own, each from predictions and labels."""

import operator
import re
from collections import Counter
from collections.abc import Hashable, Sequence

import numpy as np

from extras.readers.conll import entity_tags

ENTITY_PART = re.compile(r"[BIMESLUW]([-_].+)?", re.IGNORECASE)
Names = Sequence[Sequence[str]]  # for each example
LabelSets = Sequence[Sequence[Hashable]]


def macro_f1(predictions: Sequence[int], labels: Sequence[int]) -> float:
    return labels_macro_f1([[one] for one in predictions], [[one] for one in labels])


def mean_error(predictions: Sequence[float], labels: Sequence[float]) -> float:
    return float(np.abs(np.subtract(predictions, labels)).mean())


def tally(predictions: LabelSets, labels: LabelSets) -> tuple[Counter[Hashable], Counter[Hashable]]:
    """For each label: how often it was rightly given, and how often it was given plus how often it was true."""
    pairs = list(zip(predictions, labels, strict=True))
    right = Counter(name for ours, true in pairs for name in ours if name in true)
    return right, Counter(name for ours, true in pairs for name in [*ours, *true])


def micro_f1(predictions: Names, labels: Names) -> float:
    right, mentions = tally(predictions, labels)
    return 2 * right.total() / max(1, mentions.total())


def labels_macro_f1(predictions: LabelSets, labels: LabelSets) -> float:
    """Over the labels that are given or true anywhere."""
    right, mentions = tally(predictions, labels)
    return sum(2 * right[name] / count for name, count in mentions.items()) / max(1, len(mentions))


def marks_entities(tags: Sequence[str]) -> bool:
    """Whether they are BIO tags, or of its relatives BIOES, BMES and BILOU."""
    return any(tag[0] in "OoBb" for tag in entity_tags(tags))


def entities(sentences: Names) -> set[tuple[int, int, int, str]]:
    """Each one's sentence, start, end and type. As in CoNLL's evaluator, an I with no B before it starts one.

    Any tag that is no part of an entity, such as _, counts as O.
    """
    found = set()
    for sentence, tags in enumerate(sentences):
        parts = [tag[0].upper() if ENTITY_PART.fullmatch(tag) else "O" for tag in tags]
        start = 0
        for place, (tag, part, following) in enumerate(zip(tags, parts, [*parts[1:], "O"], strict=True)):
            if part in "BIM" and following in "IMEL" and tags[place + 1][2:] == tag[2:]:
                continue
            if part != "O":
                found.add((sentence, start, place, tag[2:]))
            start = place + 1
    return found


def entity_f1(predictions: Names, labels: Names) -> float:
    ours = entities(predictions)
    true = entities(labels)
    return 2 * len(ours & true) / max(1, len(ours) + len(true))


def word_accuracy(predictions: Names, labels: Names) -> float:
    right = sum(sum(map(operator.eq, ours, true)) for ours, true in zip(predictions, labels, strict=True))
    return right / sum(map(len, labels))
