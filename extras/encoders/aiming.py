"""Initial weights that aim rotary attention heads at once where they would take thousands of steps to learn to look.

Rotary positions turn each pair of a head's dimensions by its frequency w for every position.

- A neighbour head needs only its biases. If the key's is (1, 0) on a pair and the query's is (cos wd, sin wd), the
  pair scores cos w(j - i - d) from token i to token j. Summed over the fast pairs, that peaks d tokens away.
- A same-token head gives its query and key one projection, on the pairs that hardly turn, so equal tokens score high
  at any distance. Its biases are a neighbour head's for d = 0, negated, so that it looks away from the token itself:
  else a repeated phrase, whose states are equal, would look like no match. It subtracts what it finds from the state.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

SAME_TOKEN = 0
TARGETS = [[-1, 1, -2, 2], [-1, SAME_TOKEN, 1, SAME_TOKEN]]  # by layer and head; all others stay random
PEAK = 2.5  # how much higher a neighbour head scores its target than the tokens beside that
MATCH = 8.0  # about the score of equal tokens in a same-token head
FAST = 0.05  # radians a position
SLOW = 0.02
WIDE = 64  # as in all named sizes; a narrower head's biases would ripple and hide its matches


@torch.no_grad()
def aim_heads(layer: Any, targets: list[int], frequencies: Tensor) -> None:
    """Dimension i of a head pairs with i + D / 2. Shapes are as in model.py."""
    query, key, value = layer.qkv.weight.unflatten(0, (3, layer.heads, -1))  # (A, D, H)
    query_bias, key_bias, _ = layer.qkv.bias.unflatten(0, (3, layer.heads, -1))  # (A, D)
    out = layer.attention_out.weight.unflatten(1, (layer.heads, -1))  # (H, A, D)
    size = query.size(1)
    pairs = len(frequencies)
    fast = frequencies > FAST
    for head, target in enumerate(targets[: layer.heads]):
        if target == SAME_TOKEN:
            slow = F.pad((frequencies < SLOW).repeat(2), (0, size % 2))
            gain = (MATCH * size**0.5 / slow.sum().clamp(min=1)).sqrt()
            query[head] = key[head] = gain * slow[:, None] * nn.init.orthogonal_(torch.empty_like(query[head]))
            out[:, head] = -nn.init.orthogonal_(value[head], gain=0.5).T
            if size >= WIDE:
                length = fast * (MATCH * size**0.5 / fast.sum()).sqrt()
                key_bias[head, :pairs] = length
                query_bias[head, :pairs] = -length
        else:
            drop_at_one_token = (fast * (1 - frequencies.cos())).sum()
            length = fast * (PEAK * size**0.5 / drop_at_one_token).sqrt()
            key_bias[head, :pairs] = length
            query_bias[head, :pairs] = length * (target * frequencies).cos()
            query_bias[head, pairs : 2 * pairs] = length * (target * frequencies).sin()
