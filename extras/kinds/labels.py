"""--kind labels: any number of labels for a text. Each has a logit of its own, and is given if that is above 0."""

from array import array
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor, nn

from model import Encoder
from support.corpus.tokenizer import Tokenizer
from support.seams.kind import Example, Kind

Names = Sequence[Sequence[str]]  # for each example


@dataclass(frozen=True)
class Labels(Kind):
    single: Kind  # the kind with one class a text, whose rows and network serve
    classes: Sequence[str] = ()

    multi_label = True

    def fitted(self, classes: Sequence[str], train: Sequence[Example]) -> Kind:
        return replace(self, classes=classes)

    def rows(self, examples: Sequence[Example], tokenizer: Tokenizer, length: int, for_training: bool) -> list[Any]:
        if for_training:
            examples = [
                one._replace(label=array("b", [name in one.label for name in self.classes])) for one in examples
            ]
        return self.single.rows(examples, tokenizer, length, for_training)

    def network(self, encoder: Encoder, classes: Sequence[str], pooling: str) -> nn.Module:
        return self.single.network(encoder, classes, pooling)

    def loss(self, logits: Tensor, targets: Tensor, mask: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(logits, targets.float())  # both (B, C)

    def predictions(self, examples: Sequence[Example], rows: Sequence[Any], logits: Sequence[np.ndarray]) -> list[Any]:
        return [[self.classes[number] for number in np.flatnonzero(row > 0).tolist()] for row in logits]

    def probabilities(
        self, examples: Sequence[Example], rows: Sequence[Any], logits: Sequence[np.ndarray]
    ) -> list[Any]:
        return [(1 / (1 + np.exp(-row[row > 0]))).tolist() for row in logits]


def tally(predictions: Names, labels: Names) -> tuple[Counter[str], Counter[str]]:
    """For each label: how often it was rightly given, and how often it was given plus how often it was true."""
    pairs = list(zip(predictions, labels, strict=True))
    right = Counter(name for ours, true in pairs for name in ours if name in true)
    return right, Counter(name for ours, true in pairs for name in [*ours, *true])


def micro_f1(predictions: Names, labels: Names) -> float:
    right, mentions = tally(predictions, labels)
    return 2 * right.total() / max(1, mentions.total())


def macro_f1(predictions: Names, labels: Names) -> float:
    """Over the labels that are given or true anywhere."""
    right, mentions = tally(predictions, labels)
    return sum(2 * right[name] / count for name, count in mentions.items()) / max(1, len(mentions))


METRICS = {"micro_f1": micro_f1, "macro_f1": macro_f1}
