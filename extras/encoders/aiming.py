"""Initial weights under which rotary attention heads start out looking where they would only later learn to."""

from typing import Any

import torch
from torch import Tensor, nn

PEAK = 2.5  # how much higher a neighbour head scores its offset than the positions beside that
MATCH = 8.0  # the score of a token with its like, in a same-token head
FAST = 0.05  # radians a position: pairs of dimensions that turn faster tell near positions apart
SLOW = 0.02  # and those that turn slower hardly see them


def offsets_of(number: int, heads: int) -> list[int | None]:
    first = [-1, 1, -2, 2]
    second = [None, -1, 1, None] if heads > 2 else [None, None]
    return ([first, second, []][min(number, 2)])[:heads]


@torch.no_grad()
def aim_heads(layer: Any, number: int, frequencies: Tensor) -> None:
    pairs = len(frequencies)
    query, key, value = layer.qkv.weight.unflatten(0, (3, layer.heads, -1))  # (A, D, H)
    query_bias, key_bias, _ = layer.qkv.bias.unflatten(0, (3, layer.heads, -1))  # (A, D)
    out = layer.attention_out.weight.unflatten(1, (layer.heads, -1))  # (H, A, D)
    size = query.size(1)
    for head, offset in enumerate(offsets_of(number, layer.heads)):
        if offset is not None:
            fast = frequencies > FAST
            length = fast * (PEAK * size**0.5 / (1 - frequencies.cos()).mul(fast).sum()).sqrt()
            key_bias[head, :pairs] = length
            query_bias[head, :pairs] = length * (offset * frequencies).cos()
            query_bias[head, pairs : 2 * pairs] = length * (offset * frequencies).sin()
        else:
            slow = F_pad(frequencies < SLOW, size)
            shared = nn.init.orthogonal_(torch.empty_like(query[head])) * slow[:, None]
            query[head] = key[head] = shared * (MATCH * size**0.5 / slow.sum().clamp(min=1)).sqrt()
            nn.init.orthogonal_(value[head], gain=0.5)
            out[:, head] = -value[head].T


def F_pad(x, size):
    return nn.functional.pad(x.repeat(2), (0, size % 2))
