"""Running a task whose own `loss` expects padded rows on the CPU."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from support.runtime import Runtime


@dataclass(frozen=True)
class PaddedRows:
    """Not a tuple, so the feed leaves its tensors on the CPU."""

    part: Any
    whole: Any


class OwnLoss:
    """Stands in for a task whose `loss` sends its own inputs to the device and divides by its own counts."""

    def __init__(self, task: Any, runtime: Runtime) -> None:
        self.task = task
        self.runtime = runtime

    def __getattr__(self, name: str) -> Any:
        return getattr(self.task, name)

    def counts(self, whole: Any) -> list[int]:
        return [1]

    def pack(self, part: Any, whole: Any) -> PaddedRows:
        return PaddedRows(part, whole)

    def loss_sums(self, network: nn.Module, inputs: PaddedRows) -> tuple[list[Tensor], Any]:
        loss, outputs = self.task.loss(network, inputs.part, inputs.whole, self.runtime)
        return [loss], outputs
