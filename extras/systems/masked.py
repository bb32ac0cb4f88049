"""Plain MLM as a task, for the systems that change only a part of it."""

from typing import Any

from torch import Generator, Tensor, nn

from model import Encoder, MaskedLM
from objectives import loss_sum, mlm
from support.seams.task import Outputs, Task


class MaskedTask(Task):
    default_rate = 0.15

    def network(self, encoder: Encoder) -> nn.Module:
        return MaskedLM(encoder)

    def corrupt(self, ids: Tensor, rng: Generator) -> tuple[Tensor, Tensor]:
        return mlm(ids, self.vocab, rng, self.rate)

    def loss_sums(self, network: nn.Module, inputs: Any) -> tuple[list[Tensor], Outputs]:
        logits = network(inputs.ids, inputs.rows, scored=inputs.scored.tokens)
        return [loss_sum(logits, inputs.scored.labels)], [(logits, inputs.scored.labels)]
