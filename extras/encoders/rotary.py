"""Rotary positions (Su et al. 2021) on packed tokens. Shapes are as in model.py."""

from typing import Any

import torch
from torch import Tensor

Angles = tuple[Tensor, Tensor]


def rotary_angles(positions: Tensor, frequencies: Tensor, head_size: int) -> Angles:
    """Cosines (N, 3, 1, D), which are 1 wherever nothing turns, and sines (N, 1, 1, D / 2)."""
    pairs = head_size // 2
    angles = positions[:, None, None, None] * frequencies
    cos = angles.new_ones(positions.size(0), 3, 1, head_size)
    cos[:, :2, :, : 2 * pairs] = angles.cos().repeat(1, 1, 1, 2)
    return cos, angles.sin()


def rotate(qkv: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    """In queries and keys, turn each pair of dimensions (i, i + D / 2) by its angle. If D is odd, the last stays."""
    pairs = sin.size(-1)
    first = slice(0, pairs)
    second = slice(pairs, 2 * pairs)
    turned = qkv * cos.to(qkv.dtype)
    turned[:, :2, :, first].addcmul_(qkv[:, :2, :, second], sin, value=-direction)
    turned[:, :2, :, second].addcmul_(qkv[:, :2, :, first], sin, value=direction)
    return turned


class Rotation(torch.autograd.Function):
    """A rotation's gradient is the rotation back: three kernels, where autograd would take four times as many."""

    @staticmethod
    def forward(context: Any, qkv: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        context.save_for_backward(cos, sin)
        return rotate(qkv, cos, sin, direction=1)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = context.saved_tensors
        return rotate(gradient, cos, sin, direction=-1), None, None


def rotated(qkv: Tensor, heads: int, angles: Angles) -> Tensor:
    """(N, 3H), with the queries and keys turned."""
    qkv = qkv.unflatten(1, (3, heads, -1))  # (N, 3, A, D)
    if not torch.compiler.is_exporting():
        return Rotation.apply(qkv, *angles).flatten(1)
    cos, sin = angles  # ONNX has no writing in place
    pairs = sin.size(-1)
    first, second, rest = qkv.split([pairs, pairs, qkv.size(-1) - 2 * pairs], dim=-1)
    is_turned = torch.tensor([1.0, 1.0, 0.0])[:, None, None]
    return (qkv * cos + torch.cat([-second * sin, first * sin, 0 * rest], dim=-1) * is_turned).flatten(1)
