"""What the pretraining loop asks of a task. train.PaperTask answers for the paper, and extras/systems for the rest.

The work is split where the GPU begins.

- On the CPU, in another process and ahead of the step: `batch` makes every random draw, `counts` finds what the loss
  is divided by, and `pack` does all the indexing whose size depends on the data.
- On the device: `loss_sums` runs the network. It reads no value back, so it never waits and can be compiled.

Shapes are as in model.py.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Generator, Tensor, nn

from data import Rows
from model import Encoder, Packing, true_positions
from objectives import IGNORE, OBJECTIVES, Vocabulary
from support.corpus.tokenizer import Tokenizer
from support.feed import deliver
from support.runtime import Runtime
from support.weights.checkpoint import Checkpoint

Outputs = list[tuple[Tensor, Tensor]]  # for each head: the logits and labels of what it scored


class Batch(NamedTuple):
    """Corrupted rows. A task may have more fields, each (B, T) too, so that rows can be dealt out to ranks."""

    ids: Tensor
    mask: Tensor
    labels: Tensor


class Scored(NamedTuple):
    """The tokens that a head is scored on. --compile adds a few with the label IGNORE."""

    tokens: Tensor  # (S,) each one's index among the N packed tokens
    labels: Tensor  # (S,)

    @classmethod
    def of(cls, labels: Tensor, mask: Tensor) -> "Scored":
        packed = labels[mask]
        tokens = true_positions(packed != IGNORE)
        return cls(tokens, packed[tokens])


class Inputs(NamedTuple):
    """What a forward pass needs. A task may have other fields: (B, T) tensors, and Packings, each before its Scored.

    A list of Scored picks from among the tokens of another Scored.
    """

    ids: Tensor
    rows: Packing
    scored: Scored


@dataclass
class Task:
    tokenizer: Tokenizer
    vocab: Vocabulary
    settings: Any  # train.Settings
    teacher: Checkpoint | None = None

    progress = 0.0  # the share of the budget that is spent, for the batch being built
    segments: ClassVar[int] = 1  # rows of the encoder's segment table
    default_rate: ClassVar[Any] = None
    max_rate: ClassVar[float] = 1.0
    # Peak learning rates, as in objectives.Objective. On equal terms, the tasks in extras/ start from MLM's.
    lr_base: ClassVar[float] = OBJECTIVES["mlm"].lr_base
    lr: ClassVar[float] = OBJECTIVES["mlm"].lr

    @property
    def heads(self) -> dict[str, tuple[str, ...]]:
        """Each one's prefix in the log, and its classes. None means the vocabulary."""
        return {"": ()}

    @property
    def terms(self) -> dict[str, float]:
        """The names and weights of the loss's terms, if the log is to have each."""
        return {}

    @property
    def rate(self) -> Any:
        return self.rate_from(self.default_rate)

    def rate_from(self, default: float | None) -> Any:
        first = self.settings.rate or default
        if first is None or self.settings.final_rate is None:
            return first
        return first + self.progress * (self.settings.final_rate - first)

    def move_rate(self, progress: float) -> None:
        self.progress = progress

    @property
    def added_tokens(self) -> int:
        """How much longer than the corpus's row a row of the batch may be."""
        return 0

    def check(self, rows: Rows) -> None:
        """Raise a UserError if it cannot train on these rows."""

    def network(self, encoder: Encoder) -> nn.Module:
        """The encoder under the task's heads."""
        raise NotImplementedError

    def batch(self, rows: Rows, numbers: Sequence[int], rng: Generator) -> Any:
        ids = torch.from_numpy(rows.batch(numbers))
        corrupted, labels = self.corrupt(ids, rng)
        return Batch(corrupted, ids != self.tokenizer.pad_id, labels)

    def corrupt(self, ids: Tensor, rng: Generator) -> tuple[Tensor, Tensor]:
        """Corrupted ids, and labels."""
        raise NotImplementedError

    def counts(self, whole: Any) -> list[int]:
        """For each term of the loss, the tokens that it scores in the `whole` batch."""
        return [count_scored(whole.labels)]

    def pack(self, part: Any, whole: Any) -> Any:
        """The inputs for `part` of the `whole` batch's rows."""
        return Inputs(part.ids, Packing.of(part.mask), Scored.of(part.labels, part.mask))

    def loss_sums(self, network: nn.Module, inputs: Any) -> tuple[list[Tensor], Outputs]:
        """Each term of the loss, summed over its tokens, and what was predicted."""
        raise NotImplementedError

    def loss(self, network: nn.Module, part: Any, whole: Any, runtime: Runtime) -> tuple[Tensor, Outputs]:
        """All of that in one call. A task that overrides this trains through it, on padded rows: see `OwnLoss`."""
        sums, outputs = self.loss_sums(network, deliver(self.pack(part, whole), runtime))
        return (torch.stack(sums) / runtime.send(torch.tensor(self.counts(whole)))).sum(), outputs


def count_scored(labels: Tensor) -> int:
    return max(1, int((labels != IGNORE).sum()))
