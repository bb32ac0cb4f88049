"""A pretraining task: one of the paper's objectives, set up for a tokenizer. Those in extras/ override parts of it.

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
from model import Encoder, MaskedLM, Packing, TokenClassifier, true_positions
from objectives import IGNORE, OBJECTIVES, Objective, Vocabulary, loss_sum
from support.checkpoint import Checkpoint
from support.feed import deliver
from support.runtime import Runtime
from support.tokenizer import Tokenizer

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
    """What a forward pass needs. A task may have other fields: (B, T) tensors, and Packings, each before its Scored."""

    ids: Tensor
    rows: Packing
    scored: Scored


@dataclass
class Task:
    tokenizer: Tokenizer
    vocab: Vocabulary
    settings: Any  # train.Settings
    teacher: Checkpoint | None = None
    objective: Objective = OBJECTIVES["mlm"]

    segments: ClassVar[int] = 1  # rows of the encoder's segment table
    # For the tasks in extras/. On equal terms, all start from the paper's learning rates for MLM.
    default_rate: ClassVar[Any] = None  # none means the objective's
    max_rate: ClassVar[float] = 1.0
    lr_base: ClassVar[float] = OBJECTIVES["mlm"].lr_base
    lr: ClassVar[float] = OBJECTIVES["mlm"].lr

    @property
    def heads(self) -> dict[str, tuple[str, ...]]:
        """Each one's prefix in the log, and its classes."""
        return {"": self.objective.classes}

    @property
    def rate(self) -> Any:
        return self.settings.rate or self.default_rate

    @property
    def added_tokens(self) -> int:
        """How much longer than the corpus's row a row of the batch may be."""
        return 0

    def check(self, rows: Rows) -> None:
        """Raise a UserError if it cannot train on these rows."""

    def network(self, encoder: Encoder) -> nn.Module:
        if self.objective.classes:
            return TokenClassifier(encoder, self.objective.outputs)
        return MaskedLM(encoder)

    def batch(self, rows: Rows, numbers: Sequence[int], rng: Generator) -> Any:
        ids = torch.from_numpy(rows.batch(numbers))
        corrupted, labels = self.corrupt(ids, rng)
        return Batch(corrupted, ids != self.tokenizer.pad_id, labels)

    def corrupt(self, ids: Tensor, rng: Generator) -> tuple[Tensor, Tensor]:
        if self.rate is None:
            return self.objective.corrupt(ids, self.vocab, rng)
        return self.objective.corrupt(ids, self.vocab, rng, self.rate)

    def counts(self, whole: Any) -> list[int]:
        """For each term of the loss, the tokens that it scores in the `whole` batch."""
        return [count_scored(whole.labels)]

    def pack(self, part: Any, whole: Any) -> Any:
        """The inputs for `part` of the `whole` batch's rows."""
        return Inputs(part.ids, Packing.of(part.mask), Scored.of(part.labels, part.mask))

    def loss_sums(self, network: nn.Module, inputs: Any) -> tuple[list[Tensor], Outputs]:
        """Each term of the loss, summed over its tokens, and what was predicted."""
        logits = network(inputs.ids, inputs.rows, scored=inputs.scored.tokens)
        return [loss_sum(logits, inputs.scored.labels)], [(logits, inputs.scored.labels)]

    def loss(self, network: nn.Module, part: Any, whole: Any, runtime: Runtime) -> tuple[Tensor, Outputs]:
        """All of that in one call. A task that overrides this trains through it, on padded rows: see `OwnLoss`."""
        sums, outputs = self.loss_sums(network, deliver(self.pack(part, whole), runtime))
        return (torch.stack(sums) / runtime.send(torch.tensor(self.counts(whole)))).sum(), outputs


def count_scored(labels: Tensor) -> int:
    return max(1, int((labels != IGNORE).sum()))
