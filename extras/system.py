"""A base for a task that computes its own loss on padded rows, answered here for plain MLM.

That is the short way to try an idea: `loss` may index and count as it likes. It costs flash attention and --compile,
which a subclass of support.seams.task.Task keeps by splitting the same work into `pack` and `loss_sums`.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from data import Rows
from extras.systems.masked import MaskedTask
from objectives import IGNORE, loss_sum
from support.runtime import Runtime
from support.seams.task import Batch, Outputs, count_scored

MaskedBatch = Batch


class System(MaskedTask):
    heads: dict[str, tuple[str, ...]] = {"": ()}

    def loss(self, network: nn.Module, part: Any, whole: Any, runtime: Runtime) -> tuple[Tensor, Outputs]:
        """The share of the `whole` batch's mean loss that falls on `part` of its rows. Both are on the CPU."""
        logits = network(runtime.send(part.ids), part.mask, scored=part.labels != IGNORE)
        return mean_losses([(logits, part.labels, whole.labels)], runtime)


def mean_losses(heads: Sequence[tuple[Tensor, Tensor, Tensor]], runtime: Runtime) -> tuple[Tensor, Outputs]:
    """The sum over heads, each given as its logits, the part's labels and the whole batch's."""
    outputs = [(logits, runtime.send(labels[labels != IGNORE])) for logits, labels, _ in heads]
    losses = [loss_sum(*output) / count_scored(whole) for output, (_, _, whole) in zip(outputs, heads, strict=True)]
    return torch.stack(losses).sum(), outputs


def sentence_starts(rows: Rows, number: int) -> list[int]:
    return rows.sentence_starts(number)
