"""Around torch's AdamW: loss scaling for fp16 and skipping non-finite gradients, with no wait for the GPU."""

from collections import deque
from typing import Any

import torch
from torch import Tensor, nn

from support.cli import UserError

FIRST_SCALE = 2.0**16  # both as in torch.amp.GradScaler
GROWTH_INTERVAL = 2000
MAX_BAD_STEPS = 10
GPU_LAG = 2  # steps that may be queued on a GPU before `watch` asks how the first of them went


class Diverged(UserError):
    """Training has given weights or gradients that are not numbers."""


class Optimizer:
    """It scales fp16 losses itself: GradScaler's scale has no floor, and once that reaches 0 a good step writes NaN."""

    def __init__(self, network: nn.Module, adam: torch.optim.AdamW, precision: str) -> None:
        self.parameters = list(network.parameters())
        self.adam = adam
        device = self.parameters[0].device
        self.scaling = precision == "fp16"
        self.scale = torch.tensor(FIRST_SCALE if self.scaling else 1.0, device=device)
        # Counts of steps: good ones since the last bad one, bad ones in a row, and all that were skipped.
        self.good, self.bad, self.skipped = torch.zeros(3, dtype=torch.int64, device=device)
        self.is_updating = False  # it stays true if an update fails half-way
        self.reports: deque[tuple[Tensor, torch.cuda.Event]] = deque()

    def backward(self, loss: Tensor) -> None:
        (loss * self.scale).backward()

    def gradient_norm(self) -> Tensor:
        gradients = [p.grad for p in self.parameters if p.grad is not None]
        return torch.stack(torch._foreach_norm(gradients)).norm() / self.scale

    def step(self, lr: float, clip: Tensor) -> None:
        """Apply the gradients divided by `clip`, and clear them. If `clip` is not finite, the step is skipped."""
        finite = clip.isfinite()  # the same on all ranks, since DDP has averaged the gradients
        self.is_updating = True
        self.update(lr, self.scale * clip, finite)
        self.is_updating = False
        for parameter in self.parameters:
            parameter.grad = None

        self.good = (self.good + 1) * finite
        self.skipped = self.skipped + ~finite
        self.bad = (self.bad + (self.scale == 1)) * ~finite  # an overflow that a lower scale may cure does not count
        if self.scaling:
            grown = torch.where(self.good % GROWTH_INTERVAL == 0, 2 * self.scale, self.scale)
            self.scale = torch.where(finite, grown, self.scale / 2).clamp(1.0, 2.0**24)

    def update(self, lr: float, divisor: Tensor, finite: Tensor) -> None:
        """Step along the gradients divided by `divisor`, if they are `finite`."""
        for group in self.adam.param_groups:
            group["lr"] = lr
        if self.adam.defaults["fused"]:  # the kernel divides and skips on its own, in its one pass over the weights
            vars(self.adam).update(grad_scale=divisor, found_inf=(~finite).float())  # as GradScaler sets them
            self.adam.step()
        elif finite:
            for parameter in self.parameters:
                if parameter.grad is not None:
                    parameter.grad.div_(divisor)
            self.adam.step()

    def check(self, limit: int = MAX_BAD_STEPS, bad: Tensor | None = None) -> None:
        """Raise after a run of non-finite steps. This waits for the GPU, unless `bad` is a copy of the count."""
        if (count := int(self.bad if bad is None else bad)) >= limit:
            outcome = "so training stopped; nothing was saved from them. Try a lower --lr or another --precision"
            raise Diverged(f"{count} steps in a row had non-finite gradients, {outcome}")

    def watch(self) -> None:
        """`check`, for every step. On a GPU it reads the count of a few steps ago, so the queue never runs empty."""
        if not self.bad.is_cuda:
            return self.check()
        self.reports.append((self.bad.to("cpu", non_blocking=True), torch.cuda.current_stream().record_event()))
        if len(self.reports) > GPU_LAG:
            bad, copied = self.reports.popleft()
            copied.synchronize()
            self.check(bad=bad)

    def state_dict(self) -> dict[str, Any]:
        counts = {name: int(getattr(self, name)) for name in ("good", "bad", "skipped")}
        return {"adam": self.adam.state_dict()["state"], "scale": float(self.scale) if self.scaling else None, **counts}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.adam.load_state_dict({"state": state["adam"], "param_groups": self.adam.state_dict()["param_groups"]})
        for name in ("good", "bad", "skipped"):
            getattr(self, name).fill_(state[name])
        if self.scaling:
            self.scale.fill_(state["scale"] or FIRST_SCALE)
