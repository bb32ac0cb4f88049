"""What the objectives that have a network or a batch of their own share. Each of them is a train.Task.

A task splits its work where the GPU begins, as train.TokenTask does:

- On the CPU, in another process and ahead of the step: `batch` makes every random draw, `counts` finds what each term
  of the loss is divided by, and `pack` does all the indexing whose size depends on the data.
- On the device: `loss_sums` runs the network. It reads no value back, so it never waits and can be compiled.

Its batch is any named tuple of (B, T) tensors with `ids`, `mask` and `labels`. Its inputs are any named tuple of `ids`,
of other (B, T) tensors, and of Packings, each before its Scored. A list of Scored picks from another Scored's tokens.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Generator, Tensor

from data import Rows
from model import Encoder, Network, Packing
from objectives import OBJECTIVES, Vocabulary, loss_sum
from support.checkpoint import Checkpoint
from support.monitor import Heads, Outputs
from support.tokenizer import Tokenizer
from train import Batch, Inputs, Scored, Settings, count_scored, with_head


@dataclass
class BaseTask:
    """A subclass adds `network`, `batch`, `counts`, `pack` and `loss_sums`."""

    settings: Settings
    tokenizer: Tokenizer
    vocab: Vocabulary
    teacher: Checkpoint | None = None

    objective = OBJECTIVES["mlm"]  # its corruption, its highest rate, and on equal terms its learning rates
    default_rate = 0.15  # 0 if the objective takes no rate
    segments = 1  # rows of the encoder's segment table

    @property
    def length(self) -> int:
        """Of the corpus's sequences. It is less than --seq-len if the task adds tokens."""
        return self.settings.seq_len

    @property
    def heads(self) -> Heads:
        return {"": self.objective.classes}

    def check(self, rows: Rows) -> None:
        """Raises a UserError if the task cannot train on these sequences."""

    def rate(self, progress: float) -> float:
        return moving_rate(self.settings, self.default_rate, progress)

    def corrupt(self, ids: Tensor, rng: Generator, progress: float = 0.0) -> tuple[Tensor, Tensor]:
        rate = [self.rate(progress)] if self.settings.rate or self.default_rate else []
        return self.objective.corrupt(ids, self.vocab, rng, *rate)

    def corrupted(self, rows: Rows, numbers: Sequence[int], rng: Generator, progress: float) -> Batch:
        ids = torch.from_numpy(rows.batch(numbers))
        corrupted, labels = self.corrupt(ids, rng, progress)
        return Batch(corrupted, ids != self.tokenizer.pad_id, labels)


def moving_rate(settings: Settings, default: float, progress: float) -> float:
    """On its way from --rate to --final-rate. `progress` is the share of the budget that is spent."""
    first = settings.rate or default
    return first + progress * ((settings.final_rate or first) - first)


class OneHead(BaseTask):
    """MLM's batch, network and loss. A subclass changes `corrupt` or `loss_sums`."""

    def network(self, encoder: Encoder) -> Network:
        return with_head(encoder, self.objective)

    def batch(self, rows: Rows, numbers: Sequence[int], rng: Generator, progress: float = 0.0) -> Batch:
        return self.corrupted(rows, numbers, rng, progress)

    def counts(self, batch: Batch) -> list[int]:
        return [count_scored(batch.labels)]

    def pack(self, batch: Batch) -> Inputs:
        return Inputs(batch.ids, Packing.of(batch.mask), Scored.of(batch.labels, batch.mask))

    def loss_sums(self, network: Network, inputs: Inputs) -> tuple[list[Tensor], Outputs]:
        logits = network(inputs.ids, inputs.packing, scored=inputs.scored.tokens)
        return [loss_sum(logits, inputs.scored.labels)], [(logits, inputs.scored.labels)]
