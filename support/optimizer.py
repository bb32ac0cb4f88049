"""One AdamW update: loss scaling for fp16, clipping, and skipping non-finite gradients, with no wait for the GPU."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from support.cli import UserError

FIRST_SCALE, GROWTH_INTERVAL = 2.0**16, 2000  # as in torch.amp.GradScaler
MAX_BAD_STEPS = 10


class Optimizer:
    """AdamW at (0.9, 0.999, 1e-8), with no decay on biases and norms and the gradient's norm clipped at 1.

    It scales fp16 losses itself: GradScaler's scale has no floor, and once that reaches 0 a good step writes NaN.
    """

    def __init__(
        self, network: nn.Module, weight_decay: float, precision: str, not_adam: Sequence[Tensor] = ()
    ) -> None:
        self.parameters = list(network.parameters())
        device = self.parameters[0].device
        own = [p for p in self.parameters if all(p is not other for other in not_adam)]
        groups = [
            {"params": [p for p in own if p.ndim >= 2], "weight_decay": weight_decay},
            {"params": [p for p in own if p.ndim < 2], "weight_decay": 0.0},
        ]
        self.fused = device.type != "mps"
        self.adam: Any = torch.optim.AdamW(groups, betas=(0.9, 0.999), eps=1e-8, fused=self.fused)
        self.scaling = precision == "fp16"
        self.scale = torch.tensor(FIRST_SCALE if self.scaling else 1.0, device=device)
        # Counts of steps: good ones since the last bad one, bad ones in a row, and all that were skipped.
        self.good, self.bad, self.skipped = torch.zeros(3, dtype=torch.int64, device=device)

    def backward(self, loss: Tensor) -> None:
        (loss * self.scale).backward()

    def step(self, lr: float) -> Tensor:
        """Apply and clear the gradients, and return their norm before clipping."""
        gradients = [p.grad for p in self.parameters if p.grad is not None]
        norm = torch.stack(torch._foreach_norm(gradients)).norm() / self.scale
        finite = norm.isfinite()  # the same on all ranks, since DDP has averaged the gradients
        self.update(lr, self.scale * norm.clamp(min=1.0), finite)
        for parameter in self.parameters:
            parameter.grad = None

        self.good, self.skipped = (self.good + 1) * finite, self.skipped + ~finite
        self.bad = (self.bad + (self.scale == 1)) * ~finite  # an overflow that a lower scale may cure does not count
        if self.scaling:
            grown = torch.where(self.good % GROWTH_INTERVAL == 0, 2 * self.scale, self.scale)
            self.scale = torch.where(finite, grown, self.scale / 2).clamp(1.0, 2.0**24)
        return norm

    def update(self, lr: float, divisor: Tensor, finite: Tensor) -> None:
        """Step along the gradients divided by `divisor`, if they are `finite`."""
        for group in self.adam.param_groups:
            group["lr"] = lr
        if self.fused:  # the kernel divides and skips on its own, in its one pass over the weights
            self.adam.grad_scale, self.adam.found_inf = divisor, (~finite).float()
            self.adam.step()
        elif finite:
            for parameter in self.parameters:
                if parameter.grad is not None:
                    parameter.grad.div_(divisor)
            self.adam.step()

    def check(self, limit: int = MAX_BAD_STEPS) -> None:
        """Raise after a run of non-finite steps. This waits for the GPU."""
        if (bad := int(self.bad)) >= limit:
            raise UserError(
                f"{bad} steps in a row had non-finite gradients, so training stopped; nothing was saved from them. "
                "Try a lower --lr or another --precision"
            )

    def state_dict(self) -> dict[str, Any]:
        counts = {name: int(getattr(self, name)) for name in ("good", "bad", "skipped")}
        return {"adam": self.adam.state_dict()["state"], "scale": float(self.scale) if self.scaling else None, **counts}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.adam.load_state_dict({"state": state["adam"], "param_groups": self.adam.state_dict()["param_groups"]})
        for name in ("good", "bad", "skipped"):
            getattr(self, name).fill_(state[name])
        if self.scaling:
            self.scale.fill_(state["scale"] or FIRST_SCALE)
