"""What the fine-tuning loop asks of a kind of task. finetune.py answers for classes, scores and spans."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from torch import Tensor, nn

from model import Encoder
from support.corpus.tokenizer import Tokenizer


class Example(NamedTuple):
    id: str
    text: str  # SQuAD: the question
    text2: str | None  # SQuAD: the context
    label: Any  # a class number, a score, SQuAD's answers as (start, text) pairs, or None if unlabelled


class Kind(Protocol):
    head: str  # as checkpoints name it

    def rows(self, examples: Sequence[Example], tokenizer: Tokenizer, length: int, for_training: bool) -> list[Any]:
        """Each has `ids` (at most `length`), the position at which its `second` segment starts, and a `target`."""

    def network(self, encoder: Encoder, classes: Sequence[str], pooling: str) -> nn.Module:
        """The encoder under a fresh head."""

    def loss(self, logits: Tensor, targets: Tensor, mask: Tensor) -> Tensor:
        """The mean over a batch, whose `mask` is false on padding."""

    def predictions(self, examples: Sequence[Example], rows: Sequence[Any], logits: Sequence[np.ndarray]) -> list[Any]:
        """One for each example, from the logits of each row."""
