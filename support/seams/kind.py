"""What the fine-tuning loop asks of a kind of task.

finetune.py answers for classes, scores and spans, and extras/kinds for several labels and for tags.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from model import Encoder
from support.corpus.tokenizer import Tokenizer

NEXT_WORD = "\n"  # between the words of a text that has a tag for each


class Example(NamedTuple):
    id: str
    text: str  # SQuAD: the question
    text2: str | None  # SQuAD: the context
    label: Any  # a class number, a score, a list of names, SQuAD's (start, text) pairs, or None if unlabelled


class Kind:
    head = "sequence"  # as checkpoints name it
    multi_label = False

    def fitted(self, classes: Sequence[str], train: Sequence[Example]) -> "Kind":
        """For a user's task, once its files are read."""
        return self

    def is_scored_by(self, metric: str) -> bool:
        return True

    def rows(self, examples: Sequence[Example], tokenizer: Tokenizer, length: int, for_training: bool) -> list[Any]:
        """Each has `ids` (at most `length`), the position at which its `second` segment starts, and a `target`."""
        raise NotImplementedError

    def network(self, encoder: Encoder, classes: Sequence[str], pooling: str) -> nn.Module:
        """The encoder under a fresh head."""
        raise NotImplementedError

    def loss(self, logits: Tensor, targets: Tensor, mask: Tensor) -> Tensor:
        """The mean over a batch, whose `mask` is false on padding."""
        raise NotImplementedError

    def predictions(self, examples: Sequence[Example], rows: Sequence[Any], logits: Sequence[np.ndarray]) -> list[Any]:
        """One for each example, from the logits of each row."""
        raise NotImplementedError

    def probabilities(
        self, examples: Sequence[Example], rows: Sequence[Any], logits: Sequence[np.ndarray]
    ) -> list[Any]:
        """Of those predictions, where there is such a thing."""
        return [None for _ in examples]

    def stored(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """A trained network's weights, as best.pt is to have them."""
        return weights


def likeliest_share(logits: np.ndarray) -> float:
    """The largest value of their softmax."""
    return float(1 / np.exp(logits - logits.max()).sum())
