"""Running what expects padded rows and a mask: a task with a `loss` of its own, or an encoder with a `forward`."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from model import Encoder, Mask, Packing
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


def accepting_packings(encoder: Encoder) -> Encoder:
    """The same encoder. If it overrides `forward`, that is from now on given a mask in place of a Packing."""
    if type(encoder).forward is Encoder.forward:
        return encoder
    own_forward = encoder.forward

    def forward(ids: Tensor, mask: Mask, segments: Tensor | None = None, scored: Tensor | None = None) -> Tensor:
        if not isinstance(mask, Packing):
            return own_forward(ids, mask, segments, scored)
        padded_mask = mask.mask.cpu()
        if scored is None:
            return own_forward(ids, padded_mask, segments, None)
        return own_forward(ids, padded_mask, segments, padded_mask).index_select(0, scored)

    encoder.forward = forward  # type: ignore[method-assign]
    return encoder
