"""--recipe fast: its defaults and its optimizer.

The shape of its steps is in lengths.py, and its first weights are in extras/encoders/first_weights.py.

The optimizer is Muon (Jordan et al. 2024) for the hidden matrices, and AdamW for all else. Muon steps along the
momentum with its singular values all set to about 1, so rare directions learn as fast as common ones.
torch.optim.Muon does that a matrix at a time, on every rank, and in bf16, which is very slow on a CPU without it.
Nor can it skip a step without waiting for the GPU.
"""

import functools
import math
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from extras.pretraining import lengths
from extras.pretraining.settings import Settings
from model import Config
from support.cli import Flags
from support.defaults import Defaults, lr_for
from support.optimizer import Optimizer

ARCH = "modern"


class Tuning(NamedTuple):
    """The optimizer's settings. A run stores them, and resumes with those that it began with."""

    momentum: float  # Muon's
    betas: tuple[float, float]  # Adam's
    adam_factor: float  # Adam's learning rate over Muon's
    decay_share: float  # of the run, at its end, in which the learning rate falls
    in_heads: bool  # whether Muon also takes a head's hidden matrix


# Other encoders and trained weights get the cautious settings, as the bold ones were measured on a fresh ARCH alone.
BOLD = Tuning(momentum=0.85, betas=(0.6, 0.99), adam_factor=2.0, decay_share=0.4, in_heads=True)
CAUTIOUS = Tuning(momentum=0.95, betas=(0.9, 0.999), adam_factor=1.0, decay_share=1.0, in_heads=False)
BOLD_LR = 1e-2  # both at a hidden size of 128
CAUTIOUS_LR = 5e-3
INIT_SHARE = 0.2  # of a run's learning rate, for going on from its weights
INIT_FACTOR = 3.0  # for going on from any weights: at least so many times the rate that AdamW has at their size
FINE_TUNING_SHARE = 0.3  # of a run's rate, for its weights: they are large, and a low rate would hardly move them
FINE_TUNING_LR = 1.5e-3  # at most, at a hidden size of 128

NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)  # Jordan's polynomial
ROUNDS = 5
ADAM_SIZE = 0.2  # a typical Adam update's root mean square; matching it lets both share one learning rate


def by_width(lr: float, hidden: int) -> float:
    """A learning rate that suits a hidden size of 128 falls in proportion as that grows."""
    return lr * 128 / max(128, hidden)


def defaults(settings: Settings, flags: Flags, is_fresh: bool) -> Flags:
    """Trained first weights bring their own learning rate."""
    arch = flags.get("arch", ARCH)
    found = {"arch": arch, "dropout": 0.0} | lengths.defaults(replace(settings, arch=arch), flags, is_fresh)
    if is_fresh:
        found["lr"] = by_width(BOLD_LR if arch == ARCH else CAUTIOUS_LR, Config.of_size(settings.size, 1).hidden)
    return found


def init_lr(stored: Defaults, config: Config) -> float:
    return max(stored.init_fast_lr or 0, INIT_FACTOR * lr_for(config))


def defaults_after(found: Defaults, settings: Settings, config: Config, is_fresh: bool) -> Defaults:
    """What a run changes in the defaults that its checkpoints hand on."""
    if is_fresh:
        found = found._replace(is_papers=False, pooling="mean")
    fine_tuning_lr = min(FINE_TUNING_SHARE * settings.lr, by_width(FINE_TUNING_LR, config.hidden))
    if fine_tuning_lr > found.lr:
        found = found._replace(is_papers=False, lr=fine_tuning_lr)
    if "repeated" in settings.objective.split("+"):  # it has learnt to match equal tokens, which dropout makes unequal
        found = found._replace(dropout=0.0)
    if not found.init_fast_lr:  # lowered only once
        found = found._replace(init_fast_lr=INIT_SHARE * settings.lr if is_fresh else settings.lr)
    return found


def tuning_for(settings: Settings) -> Tuning:
    return BOLD if settings.arch == ARCH and not settings.init else CAUTIOUS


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
    def __init__(self, network: nn.Module, adam: torch.optim.AdamW, precision: str, tuning: Tuning) -> None:
        """Takes the hidden matrices away from `adam`, and decays them as it would have."""
        super().__init__(network, adam, precision)
        self.network = network
        self.adam_groups = [group["params"] for group in adam.param_groups]
        self.weight_decay = adam.defaults["weight_decay"]
        self.dtype = torch.float32
        if precision == "bf16":
            self.dtype = torch.bfloat16
        elif precision == "fp16" and not self.scale.is_cpu:
            self.dtype = torch.float16  # safe, since no singular value passes 1.3
        self.arrange(tuning)

    def arrange(self, tuning: Tuning) -> None:
        self.tuning = tuning
        self.matrices: list[Tensor] = [
            weight
            for name, weight in self.network.named_parameters()
            if weight.ndim == 2 and ("layers." in name or (tuning.in_heads and "transform." in name))
        ]
        taken = set(self.matrices)
        for group, weights in zip(self.adam.param_groups, self.adam_groups, strict=True):
            group.update(params=[weight for weight in weights if weight not in taken], betas=tuning.betas)

        # Matrices of one shape are worked on together, and their momenta are one stack.
        groups: dict[torch.Size, list[Tensor]] = {}
        for matrix in self.matrices:
            groups.setdefault(matrix.shape, []).append(matrix)
        self.groups = [(group, group[0].new_zeros(len(group), *shape)) for shape, group in groups.items()]
        momentum_of = {matrix: momenta[i] for group, momenta in self.groups for i, matrix in enumerate(group)}
        self.momenta = [momentum_of[matrix] for matrix in self.matrices]

    @torch.no_grad()
    def update(self, lr: float, divisor: Tensor, finite: Tensor) -> None:
        step_size = lr * finite
        torch._foreach_mul_(self.matrices, 1 - self.weight_decay * step_size)
        for group, momenta in self.groups:
            gradients = torch.stack([matrix.grad for matrix in group if matrix.grad is not None]).div_(divisor)
            gradients = torch.where(finite, gradients, momenta)  # a bad step leaves the momenta as they are
            momenta.lerp_(gradients, 1 - self.tuning.momentum)
            look_ahead = gradients.lerp_(momenta, self.tuning.momentum)  # Nesterov's
            steps = orthogonalise_together(look_ahead, self.dtype).to(momenta.dtype).contiguous().mul_(step_size)
            torch._foreach_add_(group, list(steps), alpha=-ADAM_SIZE * max(group[0].shape) ** 0.5)
        super().update(lr * self.tuning.adam_factor, divisor, finite)

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "muon": self.momenta, "tuning": self.tuning._asdict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.arrange(Tuning(**state["tuning"]))
        super().load_state_dict(state)
        for momentum, saved in zip(self.momenta, state["muon"], strict=True):
            momentum.copy_(saved)
