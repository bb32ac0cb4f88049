"""--arch convbert (Jiang et al. 2020): half of each layer's heads attend, and half are dynamic convolutions.

A convolution head averages nine neighbouring values, with weights that each token computes from its query and from
a key that sums up the same span. Shapes are as in model.py, with A for the heads of one kind and K for the span.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import model
from model import Config, Encoder, Packing, self_attention

SPAN = 9


class RowConvolution(nn.Conv2d):
    """Depthwise, along each sequence. Padding is zero, as is its own border, so no other sequence is ever seen."""

    def __init__(self, hidden: int, width: int) -> None:
        super().__init__(hidden, hidden, (1, width), padding=(0, width // 2), groups=hidden, bias=False)

    def forward(self, x: Tensor, packing: Packing) -> Tensor:  # type: ignore[override]
        """From (N, H) to (N, H). As an image with its channels last in memory, it needs no transposed copy."""
        image = packing.pad(x)[:, None].permute(0, 3, 1, 2)  # (B, H, 1, T)
        weight = self.weight.flatten().view_as(self.weight)  # so that its gradient has the strides that DDP expects
        mixed = F.conv2d(image, weight, padding=self.padding, groups=self.groups)
        return packing.pack(mixed.permute(0, 2, 3, 1).squeeze(1))


class Layer(model.Layer):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        hidden = config.hidden
        self.heads = max(1, config.heads // 2)
        half = self.heads * max(1, hidden // self.heads // 2)
        self.qkv = nn.Linear(hidden, 3 * half)
        self.span_mix = RowConvolution(hidden, SPAN)
        nn.init.normal_(self.span_mix.weight, std=0.02)
        self.span_key = nn.Linear(hidden, half)
        self.span_value = nn.Linear(hidden, half)
        self.kernel = nn.Linear(half, self.heads * SPAN)
        self.attention_out = nn.Linear(2 * half, hidden)

    def attend(self, x: Tensor, packing: Packing) -> Tensor:  # type: ignore[override]
        qkv = self.qkv(x)
        key = self.span_key(self.span_mix(x, packing))
        weights = self.kernel(qkv.chunk(3, dim=1)[0] * key).unflatten(1, (self.heads, SPAN)).softmax(-1)  # (N, A, K)

        values = F.pad(packing.pad(self.span_value(x)), (0, 0, SPAN // 2, SPAN // 2))  # (B, T + K - 1, A D)
        place = packing.real + packing.real // packing.mask.size(1) * (SPAN - 1)  # where each span starts in that
        spans = (place[:, None] + torch.arange(SPAN, device=x.device)).flatten()
        near = values.flatten(0, 1).index_select(0, spans).unflatten(0, (-1, SPAN)).unflatten(2, (self.heads, -1))
        convolved = (weights.transpose(1, 2)[..., None] * near).sum(1).flatten(1)  # from (N, K, A, D) to (N, A D)
        return torch.cat([self_attention(qkv, packing, self.heads, self.dropout), convolved], dim=1)


class ConvEncoder(Encoder):
    def __init__(self, config: Config) -> None:
        super().__init__(config, Layer)
