"""What the objectives of the extras share. A system is an objective with its batch, its network and its loss.

A system splits its work where the GPU begins, as train.py does:

- On the CPU, in another process and ahead of the step: `batch` makes every random draw, `counts` finds what each term
  of the loss is divided by, and `pack` does all the indexing whose size depends on the data.
- On the device: `loss_sums` runs the network. It reads no value back, so it never waits and can be compiled.

Its batch is any named tuple of (B, T) tensors with `ids`, `mask` and `labels`. Its micro-batch is any named tuple of
`ids`, of other (B, T) tensors, and of Packings, each before its Scored. A list of Scored picks from another Scored.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Generator, Tensor

from data import Rows
from extras.pretraining.settings import Settings
from model import Encoder, Network
from objectives import OBJECTIVES, Vocabulary, loss_sum
from support.checkpoint import Checkpoint
from support.tokenizer import Tokenizer
from train import Batch, MicroBatch, corrupt, count_scored, with_head

Heads = dict[str, tuple[str, ...]]  # each head's prefix in the log, and its classes; none means the vocabulary
Outputs = list[tuple[Tensor, Tensor]]  # each head's logits and labels


@dataclass
class System:
    """As it stands, it trains `objective` as train.py would. A subclass replaces the methods that differ."""

    settings: Settings
    tokenizer: Tokenizer
    vocab: Vocabulary
    teacher: Checkpoint | None = None

    objective = OBJECTIVES["mlm"]  # its corruption, its highest rate, and on equal terms its learning rates
    default_rate = 0.15  # 0 if the objective takes no rate
    segments = 1  # rows of the encoder's segment table

    @property
    def length(self) -> int:
        """Of the corpus's sequences. It is less than --seq-len if the system adds tokens."""
        return self.settings.seq_len

    @property
    def heads(self) -> Heads:
        return {"": self.objective.classes}

    def check(self, sequences: Rows) -> None:
        """Raises a UserError if the system cannot train on these sequences."""

    def rate(self, progress: float) -> float:
        return moving_rate(self.settings, self.default_rate, progress)

    def corrupt(self, ids: Tensor, rng: Generator, progress: float = 0.0) -> tuple[Tensor, Tensor]:
        rate = [self.rate(progress)] if self.settings.rate or self.default_rate else []
        return self.objective.corrupt(ids, self.vocab, rng, *rate)

    def batch(self, sequences: Rows, numbers: Sequence[int], rng: Generator, progress: float = 0.0) -> Any:
        ids = torch.from_numpy(sequences.batch(numbers))
        corrupted, labels = self.corrupt(ids, rng, progress)
        return Batch(corrupted, ids != self.tokenizer.pad_id, labels)

    def counts(self, batch: Any) -> list[int]:
        return [count_scored(batch.labels)]

    def pack(self, batch: Any) -> Any:
        return MicroBatch.of(batch)

    def network(self, encoder: Encoder) -> Network:
        return with_head(encoder, self.objective)

    def loss_sums(self, network: Network, micro: Any) -> tuple[list[Tensor], Outputs]:
        """Each term of the loss, before its division by its count."""
        logits = network(micro.ids, micro.packing, scored=micro.scored.tokens)
        return [loss_sum(logits, micro.scored.labels)], [(logits, micro.scored.labels)]


class PaperSystem(System):
    """One of objectives.py's. train.py corrupts its batches and evaluates it, so an edit there holds for any recipe."""

    def batch(self, sequences: Rows, numbers: Sequence[int], rng: Generator, progress: float = 0.0) -> Any:
        return corrupt(replace(self.settings, rate=self.rate(progress)), self.vocab, sequences, numbers, rng)


def moving_rate(settings: Settings, default: float, progress: float) -> float:
    """On its way from --rate to --final-rate. `progress` is the share of the budget that is spent."""
    first = settings.rate or default
    return first + progress * ((settings.final_rate or first) - first)
