"""--arch modern: the encoder of --recipe fast. It has BERT's sizes and heads, with four changes.

- LayerNorm comes before each block, not after it, which allows a high learning rate.
- Positions are rotary (Su et al. 2021), so attention sees distances from the first step on.
- Each layer starts with a depthwise convolution over five tokens. BERT spends much of a small budget finding out
  that neighbours matter; this tells it.
- There are two segment embeddings, so that fine-tuning can tell the texts of a pair apart.

Shapes are as in model.py.
"""

import dataclasses

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from extras.convolution import RowConvolution
from model import Config, Dropout, Encoder, Packing, self_attention

WIDTH = 5  # tokens under the convolution
ROTARY_BASE = 10_000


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

    def forward(self, x: Tensor, rows: Packing, angles: Tensor, keep: Tensor | None = None) -> Tensor:
        x = x + self.dropout(self.mix(self.mix_norm(x), rows))
        qk, v = self.qkv(self.attention_norm(x)).split([2 * x.size(1), x.size(1)], dim=1)
        qk = rotate(qk.unflatten(1, (2 * self.heads, -1)), angles).flatten(1)
        context = self_attention(torch.cat([qk, v], dim=1), rows, self.heads, self.dropout)
        if keep is not None:
            x, context = x.index_select(0, keep), context.index_select(0, keep)
        x = x + self.dropout(self.attention_out(context))
        return x + self.dropout(self.down(F.gelu(self.up(self.feed_forward_norm(x)))))


def rotary_angles(positions: Tensor, head_size: int) -> Tensor:
    """Cosines and sines (2, N, 1, D / 2) for each token and each pair of a head's dimensions."""
    pairs = head_size // 2
    angles = positions[:, None, None] * ROTARY_BASE ** (-torch.arange(pairs, device=positions.device) / pairs)
    return torch.stack([angles.cos(), angles.sin()])


def rotate(x: Tensor, angles: Tensor) -> Tensor:
    """Turn each pair of dimensions of (N, A, D) by its angle. If D is odd, the last dimension stays."""
    cos, sin = angles.to(x.dtype).unbind()
    a, b, rest = x.split([cos.size(-1), cos.size(-1), x.size(-1) % 2], dim=-1)
    return torch.cat([a * cos - b * sin, a * sin + b * cos, rest], dim=-1)
