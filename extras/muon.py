"""The optimiser of --recipe fast: Muon (Jordan et al. 2024) for the layers' matrices, and AdamW for all else.

Muon steps along the momentum with its singular values all set to about 1, so rare directions learn as fast as
common ones. torch.optim.Muon does that in bf16, which is very slow on a CPU without it, and cannot skip a step
without waiting for the GPU.
"""

from typing import Any

import torch
from torch import Tensor, nn

from support.optimizer import Optimizer

MOMENTUM = 0.95
NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)  # Jordan's polynomial, applied five times
ADAM_SIZE = 0.2  # a typical Adam update's root mean square; matching it lets both share one learning rate


def orthogonalise(matrix: Tensor) -> Tensor:
    """About U V^T, where U S V^T is the matrix."""
    is_tall = matrix.size(0) > matrix.size(1)
    x = matrix.T if is_tall else matrix
    x = x / x.norm().clamp(min=1e-7)
    a, b, c = NEWTON_SCHULZ
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.T if is_tall else x


class Muon(Optimizer):
    def __init__(self, network: nn.Module, weight_decay: float, precision: str) -> None:
        self.matrices = [p for name, p in network.named_parameters() if "layers." in name and p.ndim == 2]
        super().__init__(network, weight_decay, precision, not_adam=self.matrices)
        self.momenta = [torch.zeros_like(matrix) for matrix in self.matrices]
        self.weight_decay = weight_decay
        self.dtype = torch.bfloat16 if precision == "bf16" else torch.float32

    @torch.no_grad()
    def update(self, lr: float, divisor: Tensor, finite: Tensor) -> None:
        for matrix, momentum in zip(self.matrices, self.momenta, strict=True):
            assert matrix.grad is not None
            gradient = torch.where(finite, matrix.grad / divisor, momentum)  # a bad step leaves the momentum as it is
            momentum.lerp_(gradient, 1 - MOMENTUM)
            direction = orthogonalise(gradient.lerp_(momentum, MOMENTUM).to(self.dtype))  # Nesterov's look-ahead
            step = ADAM_SIZE * max(matrix.shape) ** 0.5 * direction + self.weight_decay * matrix
            matrix.addcmul_(step, finite, value=-lr)
        super().update(lr, divisor, finite)

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "muon": self.momenta}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        for momentum, saved in zip(self.momenta, state["muon"], strict=True):
            momentum.copy_(saved)
