"""--kind score: STS-B's regression, for numbers of any range. It learns them in deviations from their mean."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor, nn

from model import Encoder, initialise
from support.corpus.tokenizer import Tokenizer
from support.seams.kind import Example, Kind


@dataclass(frozen=True)
class AnyRange(Kind):
    plain: Kind
    mean: float = 0.0
    deviation: float = 1.0

    def fitted(self, classes: Sequence[str], train: Sequence[Example]) -> Kind:
        if not train:  # a stored model gives the user's units by itself
            return self
        scores = [example.label for example in train]
        return replace(self, mean=statistics.fmean(scores), deviation=float(np.std(scores)) or 1.0)

    def rows(self, examples: Sequence[Example], tokenizer: Tokenizer, length: int, for_training: bool) -> list[Any]:
        if for_training:
            examples = [one._replace(label=(one.label - self.mean) / self.deviation) for one in examples]
        return self.plain.rows(examples, tokenizer, length, for_training)

    def network(self, encoder: Encoder, classes: Sequence[str], pooling: str) -> nn.Module:
        network = self.plain.network(encoder, classes, pooling)
        network.output = initialise(FullPrecision(encoder.config.hidden, 1))
        return network

    def loss(self, logits: Tensor, targets: Tensor, mask: Tensor) -> Tensor:
        return self.plain.loss(logits, targets, mask)

    def predictions(self, examples: Sequence[Example], rows: Sequence[Any], logits: Sequence[np.ndarray]) -> list[Any]:
        return [self.mean + self.deviation * score for score in self.plain.predictions(examples, rows, logits)]

    def stored(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """With the scale folded into the last layer, so that an exported model gives the user's units too."""
        weight = self.deviation * weights["output.weight"]
        bias = self.deviation * weights["output.bias"] + self.mean
        return weights | {"output.weight": weight, "output.bias": bias}


class FullPrecision(nn.Linear):
    """bf16 cannot tell 1990 from 1995."""

    def forward(self, x: Tensor) -> Tensor:
        return (x.float() * self.weight).sum(1, keepdim=True) + self.bias  # autocast would catch a matrix product


def mean_error(predictions: Sequence[float], labels: Sequence[float]) -> float:
    return float(np.abs(np.subtract(predictions, labels)).mean())


METRICS = {"mean_error": mean_error}
