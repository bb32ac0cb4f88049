"""--arch modern: an encoder of our own, which no stock class matches. It is BERT's with four changes.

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

from extras.encoders.convbert import RowConvolution
from extras.encoders.rotary import Angles, rotary_angles, rotated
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

    def encode(self, x: Tensor, packing: Packing, keep: Tensor | None = None) -> Tensor:
        size = self.config.hidden // self.config.heads
        device = "cpu" if x.is_mps else x.device  # which has no logspace
        frequencies = torch.logspace(0, -1, size // 2 + 1, base=ROTARY_BASE, device=device)[:-1]
        angles = rotary_angles(packing.positions, frequencies.to(x.device), size)
        *lower, last = self.layers
        for layer in lower:
            x = layer(x, packing, angles)
        return self.final_norm(last(x, packing, angles, keep))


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

    def forward(self, x: Tensor, packing: Packing, angles: Angles, keep: Tensor | None = None) -> Tensor:
        x = x + self.dropout(self.mix(self.mix_norm(x), packing))
        qkv = self.qkv(self.attention_norm(x)).unflatten(1, (3, self.heads, -1))  # (N, 3, A, D)
        context = self_attention(rotated(qkv, angles), packing, self.heads, self.dropout)
        if keep is not None:
            x, context = x.index_select(0, keep), context.index_select(0, keep)
        x = x + self.dropout(self.attention_out(context))
        return x + self.dropout(self.down(F.gelu(self.up(self.feed_forward_norm(x)))))
