"""--arch modern: the encoder of --recipe fast. It has BERT's sizes and heads, with four changes.

- LayerNorm comes before each block, not after it, which allows a high learning rate.
- Positions are rotary (Su et al. 2021), so attention sees distances from the first step on.
- Each layer starts with a depthwise convolution over five tokens. BERT spends much of a small budget finding out
  that neighbours matter; this tells it.
- There are two segment embeddings, so that fine-tuning can tell the texts of a pair apart.

Shapes are as in model.py.
"""

import dataclasses
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from extras.encoders.convolution import RowConvolution
from model import Config, Dropout, Encoder, Packing, self_attention

WIDTH = 5  # tokens under the convolution
ROTARY_BASE = 10_000
Angles = tuple[Tensor, Tensor]


class ModernEncoder(Encoder):
    def __init__(self, config: Config) -> None:
        super().__init__(dataclasses.replace(config, segments=2), Layer)
        self.positions = None
        self.final_norm = nn.LayerNorm(config.hidden, config.norm_eps)
        assert self.segments is not None
        self.segments.weight.data[0] = 0

    def encode(self, x: Tensor, rows: Packing, keep: Tensor | None = None) -> Tensor:
        angles = rotary_angles(rows.places(), self.config.hidden // self.config.heads)
        *lower, last = self.layers
        for layer in lower:
            x = layer(x, rows, angles)
        return self.final_norm(last(x, rows, angles, keep))


class Layer(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        hidden = config.hidden
        self.heads = config.heads
        self.mix_norm = nn.LayerNorm(hidden, config.norm_eps)
        self.mix = RowConvolution(hidden, WIDTH)
        self.attention_norm = nn.LayerNorm(hidden, config.norm_eps)
        self.qkv = nn.Linear(hidden, 3 * hidden)
        self.attention_out = nn.Linear(hidden, hidden)
        self.feed_forward_norm = nn.LayerNorm(hidden, config.norm_eps)
        self.up = nn.Linear(hidden, config.feed_forward)
        self.down = nn.Linear(config.feed_forward, hidden)
        self.dropout = Dropout(config.dropout)

    def forward(self, x: Tensor, rows: Packing, angles: Angles, keep: Tensor | None = None) -> Tensor:
        x = x + self.dropout(self.mix(self.mix_norm(x), rows))
        qkv = self.qkv(self.attention_norm(x)).unflatten(1, (3, self.heads, -1))  # (N, 3, A, D)
        context = self_attention(Rotation.apply(qkv, *angles).flatten(1), rows, self.heads, self.dropout)
        if keep is not None:
            x, context = x.index_select(0, keep), context.index_select(0, keep)
        x = x + self.dropout(self.attention_out(context))
        return x + self.dropout(self.down(F.gelu(self.up(self.feed_forward_norm(x)))))


def rotary_angles(positions: Tensor, head_size: int) -> Angles:
    """Cosines (N, 3, 1, D), which are 1 wherever nothing turns, and sines (N, 1, 1, D / 2)."""
    pairs = head_size // 2
    frequencies = torch.logspace(0, -1, pairs + 1, base=ROTARY_BASE, device=positions.device)[:pairs]
    angles = positions[:, None, None, None] * frequencies
    cos = angles.new_ones(len(positions), 3, 1, head_size)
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
