"""What train.py asks of a pretraining task, answered here for plain MLM. A system overrides what it changes.

A batch is any named tuple of (B, T) tensors on the CPU that starts with `ids`, `mask` and `labels`, so train.py can
deal its rows out to ranks and micro-batches. All its random draws are made here, and none while computing the loss.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Generator, Tensor, nn

from data import Rows
from model import Encoder, MaskedLM
from objectives import IGNORE, OBJECTIVES, Vocabulary, loss_sum, mlm
from support.checkpoint import Checkpoint
from support.runtime import Runtime
from support.tokenizer import Tokenizer

Outputs = list[tuple[Tensor, Tensor]]  # for each head: the logits and labels of what it scored


class MaskedBatch(NamedTuple):
    ids: Tensor
    mask: Tensor
    labels: Tensor


@dataclass
class System:
    tokenizer: Tokenizer
    vocab: Vocabulary
    settings: Any  # train.Settings
    teacher: Checkpoint | None = None

    heads: ClassVar[dict[str, tuple[str, ...]]] = {"": ()}  # each one's prefix in the log, and its classes
    segments: ClassVar[int] = 1  # rows of the encoder's segment table
    default_rate: ClassVar[float] = 0.15
    max_rate: ClassVar[float] = 1.0
    lr_base: ClassVar[float] = OBJECTIVES["mlm"].lr_base  # equal terms: all start from the paper's rates for MLM
    lr: ClassVar[float] = OBJECTIVES["mlm"].lr

    @property
    def rate(self) -> float:
        return self.settings.rate or self.default_rate

    @property
    def added_tokens(self) -> int:
        """How much longer than the corpus's row a row of the batch may be."""
        return 0

    def check(self, rows: Rows) -> None:
        """Raise a UserError if it cannot train on these rows."""

    def network(self, encoder: Encoder) -> nn.Module:
        return MaskedLM(encoder)

    def batch(self, rows: Rows, numbers: Sequence[int], rng: Generator) -> Any:
        ids = torch.from_numpy(rows.batch(numbers))
        corrupted, labels = self.corrupt(ids, rng)
        return MaskedBatch(corrupted, ids != self.tokenizer.pad_id, labels)

    def corrupt(self, ids: Tensor, rng: Generator) -> tuple[Tensor, Tensor]:
        return mlm(ids, self.vocab, rng, self.rate)

    def loss(self, network: nn.Module, part: Any, whole: Any, runtime: Runtime) -> tuple[Tensor, Outputs]:
        """The share of the `whole` batch's mean loss that falls on `part` of its rows."""
        logits = network(runtime.send(part.ids), part.mask, scored=part.labels != IGNORE)
        return mean_losses([(logits, part.labels, whole.labels)], runtime)


def count_scored(labels: Tensor) -> int:
    return max(1, int((labels != IGNORE).sum()))


def mean_losses(heads: Sequence[tuple[Tensor, Tensor, Tensor]], runtime: Runtime) -> tuple[Tensor, Outputs]:
    """The sum over heads, each given as its logits, the part's labels and the whole batch's."""
    outputs = [(logits, runtime.send(labels[labels != IGNORE])) for logits, labels, _ in heads]
    losses = [loss_sum(*output) / count_scored(whole) for output, (_, _, whole) in zip(outputs, heads, strict=True)]
    return torch.stack(losses).sum(), outputs


def sentence_starts(rows: Rows, number: int) -> list[int]:
    """Where sentences start in a row's text, counted from its first token, which is left out."""
    (start, stop), starts = rows.index[number], rows.corpus.sentences
    return (starts[starts.searchsorted(start, "right") : starts.searchsorted(stop)] - start).tolist()
