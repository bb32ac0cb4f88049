"""--recipe fast: its defaults and its optimizer. Those for what follows its checkpoints are in support/defaults.py.

The optimizer is Muon (Jordan et al. 2024) for the layers' matrices, and AdamW for all else. Muon steps along the
momentum with its singular values all set to about 1, so rare directions learn as fast as common ones.
torch.optim.Muon does that a matrix at a time, on every rank, and in bf16, which is very slow on a CPU without it.
Nor can it skip a step without waiting for the GPU.
"""

import functools
import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from model import Config
from support.cli import Flags
from support.optimizer import Optimizer
from train import Settings

ARCH = "modernbert"  # modern scores higher, but cannot be exported
LR = 5e-3  # at a hidden size of 128; it falls in proportion as that grows
SHORT = {"seq_len": 64}  # for ARCH at size tiny: a CPU takes eight times the steps, and longer ones showed no gain
LONG = {"seq_len": 256, "batch_size": 16}  # for modern at size tiny, which needs them to learn to match distant tokens

MOMENTUM = 0.95
NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)  # Jordan's polynomial
ROUNDS = 5
ADAM_SIZE = 0.2  # a typical Adam update's root mean square; matching it lets both share one learning rate


def defaults(asked: Settings, given: Flags, is_fresh: bool) -> Flags:
    """Trained first weights bring their own learning rate, and keep the paper's batches."""
    found: Flags = {"arch": ARCH, "dropout": 0.0}
    if not is_fresh:
        return found
    found["lr"] = peak_lr(asked.size)
    if asked.size == "tiny" and asked.data != "sample":
        arch = given.get("arch", ARCH)
        if arch == ARCH:
            found |= SHORT
        elif arch == "modern" and given.get("seq_len") in (None, LONG["seq_len"]):
            found |= LONG
    return found


def peak_lr(size: str) -> float:
    return LR * 128 / max(128, Config.of_size(size, 1).hidden)


def orthogonalise(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """For each of a stack of matrices U S V^T, about U V^T."""
    is_tall = matrices.size(1) > matrices.size(2)
    x = matrices.mT if is_tall else matrices
    x = (x / torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp(min=1e-7)).to(dtype)
    if dtype == torch.float32 and x.size(2) >= 2 * x.size(1):
        x = whole_factor(x @ x.mT) @ x
    else:
        a, b, c = NEWTON_SCHULZ
        for _ in range(ROUNDS):
            gram = x @ x.mT
            x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if is_tall else x


def whole_factor(gram: Tensor) -> Tensor:
    """What all the rounds together multiply x by, from x x^T alone. That is 40% less work, but it needs fp32."""
    a, b, c = NEWTON_SCHULZ
    factors = []
    for number in range(ROUNDS):
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        factor.diagonal(dim1=1, dim2=2).add_(a)
        factors.append(factor)
        if number < ROUNDS - 1:
            gram = factor @ gram @ factor
    return functools.reduce(torch.matmul, reversed(factors))


def orthogonalise_together(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """All ranks hold the same stack, so each does a share of it and is sent the rest."""
    if not dist.is_initialized():
        return orthogonalise(matrices, dtype)
    rank = dist.get_rank()
    ranks = dist.get_world_size()
    share = math.ceil(len(matrices) / ranks)
    mine = matrices[rank * share : (rank + 1) * share]
    shares = matrices.new_zeros(ranks, share, *matrices.shape[1:], dtype=dtype)
    shares[rank, : len(mine)] = orthogonalise(mine, dtype)
    dist.all_gather(list(shares), shares[rank].clone())
    return shares.flatten(0, 1)[: len(matrices)]


class Muon(Optimizer):
    def __init__(self, network: nn.Module, adam: torch.optim.AdamW, precision: str) -> None:
        """Takes the layers' matrices away from `adam`, and decays them as it would have."""
        super().__init__(network, adam, precision)
        self.matrices: list[Tensor] = [p for name, p in network.named_parameters() if "layers." in name and p.ndim == 2]
        self.weight_decay = adam.defaults["weight_decay"]
        taken = set(self.matrices)
        for group in adam.param_groups:
            group["params"] = [weight for weight in group["params"] if weight not in taken]

        self.dtype = torch.float32
        if precision == "bf16":
            self.dtype = torch.bfloat16
        elif precision == "fp16" and not self.scale.is_cpu:
            self.dtype = torch.float16  # safe, since no singular value passes 1.3

        # Matrices of one shape are worked on together, and their momenta are one stack.
        groups: dict[torch.Size, list[Tensor]] = {}
        for matrix in self.matrices:
            groups.setdefault(matrix.shape, []).append(matrix)
        self.groups = [(group, group[0].new_zeros(len(group), *shape)) for shape, group in groups.items()]
        momentum_of = {matrix: momenta[i] for group, momenta in self.groups for i, matrix in enumerate(group)}
        self.momenta = [momentum_of[matrix] for matrix in self.matrices]

    @torch.no_grad()
    def update(self, lr: float, divisor: Tensor, finite: Tensor) -> None:
        rate = lr * finite
        torch._foreach_mul_(self.matrices, 1 - self.weight_decay * rate)
        for group, momenta in self.groups:
            gradients = torch.stack([matrix.grad for matrix in group if matrix.grad is not None]).div_(divisor)
            gradients = torch.where(finite, gradients, momenta)  # a bad step leaves the momenta as they are
            momenta.lerp_(gradients, 1 - MOMENTUM)
            look_ahead = gradients.lerp_(momenta, MOMENTUM)  # Nesterov's
            steps = orthogonalise_together(look_ahead, self.dtype).to(momenta.dtype).contiguous().mul_(rate)
            torch._foreach_add_(group, list(steps), alpha=-ADAM_SIZE * max(group[0].shape) ** 0.5)
        super().update(lr, divisor, finite)

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "muon": self.momenta}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        for momentum, saved in zip(self.momenta, state["muon"], strict=True):
            momentum.copy_(saved)
