"""--arch modernbert (Warner et al. 2024), with the weights of transformers' class.

- LayerNorm comes before each block, and the feed-forward network is gated (GeGLU).
- Positions are rotary. A layer is global or local, and each kind has its own rotary base.
- There are no segment embeddings, and the heads start with a dense layer, GELU and LayerNorm.

Fresh weights are ours: they aim attention heads at once where they would take thousands of steps to learn to look.
Rotary positions turn each pair of a head's dimensions by its frequency w for every position.

- A neighbour head needs only its biases. If the key's is (1, 0) on a pair and the query's is (cos wd, sin wd), the
  pair scores cos w(j - i - d) from token i to token j. Summed over the fast pairs, that peaks d tokens away.
- A same-token head gives its query and key one projection, on the pairs that hardly turn, so equal tokens score high
  at any distance. Its biases are a neighbour head's for d = 0, negated, so that it looks away from the token itself:
  else a repeated phrase, whose states are equal, would look like no match. It subtracts what it finds from the state.

Shapes are as in model.py.
"""

from dataclasses import asdict, dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from extras.encoders.rotary import Angles, rotary_angles, rotated
from model import Config, Dropout, Encoder, Mask, Network, Packing, initialise, pooled, self_attention

SAME_TOKEN = 0
TARGETS = [[-1, 1, -2, 2], [-1, SAME_TOKEN, 1, SAME_TOKEN]]  # by layer and head; all others stay random
PEAK = 2.5  # how much higher a neighbour head scores its target than the tokens beside that
MATCH = 8.0  # about the score of equal tokens in a same-token head
FAST = 0.05  # radians a position
SLOW = 0.02
WIDE = 64  # as in all named sizes; a narrower head's biases would ripple and hide its matches


@dataclass(frozen=True)
class ModernBertConfig(Config):
    """`feed_forward` is the width after the gate."""

    local_layers: tuple[int, ...] = ()
    reach: int = 64  # tokens to each side that a local layer sees
    global_base: float = 10_000.0
    local_base: float = 10_000.0
    attention_bias: bool = True
    feed_forward_bias: bool = True
    norm_bias: bool = True
    head_bias: bool = True

    @classmethod
    def fresh(cls, config: Config) -> "ModernBertConfig":
        """With ModernBERT-base's ratio of widths. At 512 tokens local layers would save little, so all are global."""
        width = 3 * config.hidden // 2
        config = replace(config, feed_forward=width, positions=config.max_length, first_position=0, segments=0)
        return cls(**asdict(config))


class ModernBertEncoder(Encoder):
    config: ModernBertConfig
    config_type = ModernBertConfig

    def __init__(self, config: Config) -> None:
        super().__init__(config if isinstance(config, ModernBertConfig) else ModernBertConfig.fresh(config), Layer)
        self.positions = None
        self.norm = norm_of(self.config)
        self.final_norm = norm_of(self.config)
        self.layers[0].attention_norm = nn.Identity()  # the embeddings have just been normalised
        if self.config.attention_bias:
            for layer, targets in zip(self.layers, TARGETS, strict=False):
                assert isinstance(layer, Layer)
                aim_heads(layer, targets, self.frequencies(is_local=False))

    def frequencies(self, is_local: bool, device: torch.device | None = None) -> Tensor:
        """The angle by which each pair of a head's dimensions turns from one position to the next."""
        base = self.config.local_base if is_local else self.config.global_base
        size = self.config.hidden // self.config.heads
        return 1 / base ** (torch.arange(0, size - 1, 2, device=device) / size)

    def encode(self, x: Tensor, packing: Packing, keep: Tensor | None = None) -> Tensor:
        config = self.config
        size = config.hidden // config.heads
        angles: dict[bool, Angles] = {}
        for number, layer in enumerate(self.layers):
            is_local = number in config.local_layers
            if is_local not in angles:
                angles[is_local] = rotary_angles(packing.positions, self.frequencies(is_local, x.device), size)
            reach = config.reach if is_local else None
            x = layer(x, packing, angles[is_local], reach, keep if layer is self.layers[-1] else None)
        return self.final_norm(x)

    def head_layers(self) -> tuple[nn.Module, nn.Module]:
        hidden = self.config.hidden
        return initialise(nn.Linear(hidden, hidden, self.config.head_bias)), norm_of(self.config)

    def sequence_classifier(self, outputs: int, pooling: str) -> Network:
        return Classifier(self, outputs, pooling)

    def token_classifier(self, outputs: int) -> Network:
        return Classifier(self, outputs, pooling=None)


def norm_of(config: ModernBertConfig) -> nn.LayerNorm:
    return nn.LayerNorm(config.hidden, config.norm_eps, bias=config.norm_bias)


class Layer(nn.Module):
    def __init__(self, config: Config) -> None:
        assert isinstance(config, ModernBertConfig)
        super().__init__()
        self.heads = config.heads
        self.attention_norm = norm_of(config)
        self.qkv = nn.Linear(config.hidden, 3 * config.hidden, config.attention_bias)
        self.attention_out = nn.Linear(config.hidden, config.hidden, config.attention_bias)
        self.feed_forward_norm = norm_of(config)
        self.up = nn.Linear(config.hidden, 2 * config.feed_forward, config.feed_forward_bias)
        self.down = nn.Linear(config.feed_forward, config.hidden, config.feed_forward_bias)
        self.dropout = Dropout(config.dropout)

    def forward(self, x: Tensor, packing: Packing, angles: Angles, reach: int | None, keep: Tensor | None) -> Tensor:
        qkv = rotated(self.qkv(self.attention_norm(x)), self.heads, angles)
        context = self_attention(qkv, packing, self.heads, self.dropout, reach)
        if keep is not None:
            x, context = x.index_select(0, keep), context.index_select(0, keep)
        x = x + self.dropout(self.attention_out(context))
        value, gate = self.up(self.feed_forward_norm(x)).chunk(2, dim=1)
        return x + self.down(self.dropout(F.gelu(value) * gate))


class Classifier(Network):
    """Of each sequence; or, with no pooling, of each token. Its first two layers are those of the masked-LM head."""

    def __init__(self, encoder: ModernBertEncoder, outputs: int, pooling: str | None) -> None:
        super().__init__(encoder)
        self.pooling = pooling
        self.transform, self.norm = encoder.head_layers()
        self.dropout = Dropout(encoder.config.dropout)
        self.output = initialise(nn.Linear(encoder.config.hidden, outputs))

    def forward(self, ids: Tensor, mask: Mask, segments: Tensor | None = None) -> Tensor:
        x = pooled(self.encoder, ids, mask, segments, self.pooling) if self.pooling else self.encoder(ids, mask)
        return self.output(self.dropout(self.norm(F.gelu(self.transform(x)))))


@torch.no_grad()
def aim_heads(layer: Layer, targets: list[int], frequencies: Tensor) -> None:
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
