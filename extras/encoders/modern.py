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
from torch import Tensor, nn

import model
from extras.encoders.convbert import RowConvolution
from extras.encoders.rotary import Angles, rotary_angles, rotated
from model import Config, Encoder, Packing

WIDTH = 5  # tokens under the convolution
ROTARY_BASE = 10_000
# A stored optimizer knows a layer's weights by their places.
STORED_ORDER = ["mix_norm", "mix", "attention_norm", "qkv", "attention_out", "feed_forward_norm", "up", "down"]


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


class Layer(model.Layer):
    """The attention and the feed-forward network are model.Layer's, so an edit to those holds here too."""

    def __init__(self, config: Config) -> None:
        mix = RowConvolution(config.hidden, WIDTH)  # first, as the order of the random draws decides a seed's weights
        super().__init__(config)
        self.mix_norm = nn.LayerNorm(config.hidden, config.norm_eps)
        self.mix = mix
        self.feed_forward_norm = self.output_norm
        del self.output_norm
        for name in STORED_ORDER:
            if name in self._modules:
                self._modules[name] = self._modules.pop(name)

    def forward(self, x: Tensor, packing: Packing, angles: Angles, keep: Tensor | None = None) -> Tensor:  # type: ignore[override]
        x = x + self.dropout(self.mix(self.mix_norm(x), packing))
        context = self.attend(self.attention_norm(x), packing, lambda qkv: rotated(qkv, self.heads, angles))
        if keep is not None:
            x, context = x.index_select(0, keep), context.index_select(0, keep)
        x = x + self.dropout(self.attention_out(context))
        return x + self.dropout(self.feed_forward(self.feed_forward_norm(x)))
