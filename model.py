"""The BERT encoder, its sizes and its heads (the paper's section 3 and appendix C.1).

Post-LayerNorm, learned positions, GELU. Callers pass padded ids and a mask. Inside, the real tokens of all
rows are packed into one matrix, so no linear layer works on padding. Masks may stay on the CPU while the
model is on a GPU, which spares a wait for the GPU.

Shapes: B rows, T tokens a padded row, N real tokens in the batch, S scored tokens, H hidden, A heads, D = H / A.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

__all__ = ["SIZES", "Config", "Encoder", "MaskedLM", "SequenceClassifier", "TokenClassifier"]

SIZES = {"tiny": "L2-H128-A2", "small": "L4-H512-A8", "medium": "L8-H512-A8", "base": "L12-H768-A12"}


@dataclass(frozen=True)
class Config:
    """An encoder's shape. The defaults are RoBERTa's, as in the paper."""

    vocab_size: int
    layers: int
    hidden: int
    heads: int
    feed_forward: int
    positions: int = 514
    first_position: int = 2  # RoBERTa leaves rows 0 and 1 of its position table unused
    segments: int = 1  # rows of the segment table: BERT has 2, DistilBERT none
    dropout: float = 0.1
    norm_eps: float = 1e-5

    @classmethod
    def of_size(cls, size: str, vocab_size: int, **settings: Any) -> "Config":
        """`size` is a name from SIZES, or layers, width and heads as in L4-H256-A4."""
        shape = re.fullmatch(r"L([1-9]\d*)-H([1-9]\d*)-A([1-9]\d*)", SIZES.get(size, size))
        if not shape:
            raise ValueError(f"{size!r} is neither one of {', '.join(SIZES)} nor a shape such as L4-H256-A4")
        layers, hidden, heads = map(int, shape.groups())
        if hidden % heads:
            raise ValueError(f"{heads} heads do not divide a width of {hidden}")
        return cls(vocab_size, layers, hidden, heads, 4 * hidden, **settings)

    @property
    def max_length(self) -> int:
        return self.positions - self.first_position


class Encoder(nn.Module):
    def __init__(self, config: Config, layer: Callable[[Config], nn.Module] | None = None) -> None:
        super().__init__()
        self.config = config
        self.tokens = nn.Embedding(config.vocab_size, config.hidden)
        self.positions: nn.Embedding | None = nn.Embedding(config.positions, config.hidden)
        self.segments = nn.Embedding(config.segments, config.hidden) if config.segments else None
        self.norm = nn.LayerNorm(config.hidden, config.norm_eps)
        self.dropout = Dropout(config.dropout)
        self.layers = nn.ModuleList((layer or Layer)(config) for _ in range(config.layers))
        initialise(self)

    def forward(
        self, ids: Tensor, mask: Tensor, segments: Tensor | None = None, scored: Tensor | None = None
    ) -> Tensor:
        """Hidden states (B, T, H), zero on padding; or (S, H) where `scored` is true. All inputs are (B, T)."""
        rows = Packing.of(mask.bool(), ids.device)
        x = self.embed(ids, rows, segments)  # (N, H)
        if scored is None:
            return rows.pad(self.encode(x, rows))
        return self.encode(x, rows, keep=true_positions(scored[mask.bool()], ids.device))

    def embed(self, ids: Tensor, rows: "Packing", segments: Tensor | None = None) -> Tensor:
        x = self.tokens(rows.pack(ids))
        if self.positions is not None:
            x = x + self.positions(rows.places() + self.config.first_position)
        if self.segments is not None:
            one_segment = segments is None or self.config.segments == 1
            x = x + (self.segments.weight[0] if one_segment else self.segments(rows.pack(segments)))
        return self.dropout(self.norm(x))

    def encode(self, x: Tensor, rows: "Packing", keep: Tensor | None = None) -> Tensor:
        *lower, last = self.layers
        for layer in lower:
            x = layer(x, rows)
        return last(x, rows, keep)


class Layer(nn.Module):
    """Self-attention, then a feed-forward network, each added to its input and normalised."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.heads = config.heads
        self.qkv = nn.Linear(config.hidden, 3 * config.hidden)
        self.attention_out = nn.Linear(config.hidden, config.hidden)
        self.attention_norm = nn.LayerNorm(config.hidden, config.norm_eps)
        self.up = nn.Linear(config.hidden, config.feed_forward)
        self.down = nn.Linear(config.feed_forward, config.hidden)
        self.output_norm = nn.LayerNorm(config.hidden, config.norm_eps)
        self.dropout = Dropout(config.dropout)

    def forward(self, x: Tensor, rows: "Packing", keep: Tensor | None = None) -> Tensor:
        context = self.attend(x, rows)  # (N, H)
        if keep is not None:  # tokens never meet again after the last attention, so unscored ones can go
            x, context = x.index_select(0, keep), context.index_select(0, keep)  # (S, H)
        x = self.attention_norm(x + self.dropout(self.attention_out(context)))
        return self.output_norm(x + self.dropout(self.down(F.gelu(self.up(x)))))

    def attend(self, x: Tensor, rows: "Packing") -> Tensor:
        return self_attention(self.qkv(x), rows, self.heads, self.dropout)


def attention(qkv: Tensor, mask: Tensor | None, heads: int, dropout: "Dropout") -> Tensor:
    """softmax(q k^T / sqrt(D)) v, from (B, T, 3H) to (B, T, H). `mask` is (B, 1, 1, T), true on real keys."""
    q, k, v = (part.unflatten(2, (heads, -1)).transpose(1, 2) for part in qkv.chunk(3, dim=2))  # (B, A, T, D)
    if dropout.rate and is_eager_cpu(qkv):  # the CPU has no fused kernel with dropout
        scores = (q * q.size(-1) ** -0.5) @ k.transpose(2, 3)  # (B, A, T, T)
        if mask is not None:
            scores = scores + torch.where(mask, 0.0, torch.finfo(scores.dtype).min)
        context = dropout(scores.softmax(-1)) @ v
    else:
        context = F.scaled_dot_product_attention(q, k, v, mask, dropout.rate)
    return context.transpose(1, 2).flatten(2)


def self_attention(qkv: Tensor, rows: "Packing", heads: int, dropout: "Dropout") -> Tensor:
    """Attention within each row of packed tokens, from (N, 3H) to (N, H)."""
    if is_eager_cpu(qkv) and rows.mask.size(1) > 100:  # long rows repay a call each: no padding, and they fit the cache
        each_row = qkv.split(rows.mask.sum(1).tolist())
        return torch.cat([attention(row[None], None, heads, dropout).squeeze(0) for row in each_row])
    return rows.pack(attention(rows.pad(qkv), rows.mask[:, None, None, :], heads, dropout))


# Heads. Each takes the encoder's inputs and returns logits.


class TokenClassifier(nn.Module):
    """Dropout and one linear layer: the head of the five simple objectives, and of SQuAD."""

    def __init__(self, encoder: Encoder, outputs: int) -> None:
        super().__init__()
        self.encoder = encoder
        self.dropout = Dropout(encoder.config.dropout)
        self.output = initialise(nn.Linear(encoder.config.hidden, outputs))

    def forward(
        self, ids: Tensor, mask: Tensor, segments: Tensor | None = None, scored: Tensor | None = None
    ) -> Tensor:
        return self.output(self.dropout(self.encoder(ids, mask, segments, scored)))


class MaskedLM(nn.Module):
    """BERT's transform, then the token embeddings as the output matrix. Pass `scored`: the vocabulary is wide."""

    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        config = encoder.config
        self.encoder = encoder
        self.transform = initialise(nn.Linear(config.hidden, config.hidden))
        self.norm = nn.LayerNorm(config.hidden, config.norm_eps)
        self.bias = nn.Parameter(torch.zeros(config.vocab_size))

    def forward(
        self, ids: Tensor, mask: Tensor, segments: Tensor | None = None, scored: Tensor | None = None
    ) -> Tensor:
        return self.head(self.encoder(ids, mask, segments, scored))

    def head(self, x: Tensor) -> Tensor:
        return F.linear(self.norm(F.gelu(self.transform(x))), self.encoder.tokens.weight, self.bias)


class SequenceClassifier(nn.Module):
    """One vector a row (its first token, or the mean of its tokens), BERT's pooler and a linear layer."""

    def __init__(self, encoder: Encoder, outputs: int, pooling: str = "cls", activation: str = "tanh") -> None:
        super().__init__()
        if pooling not in ("cls", "mean"):
            raise ValueError(f"pooling is cls or mean, not {pooling!r}")
        config = encoder.config
        self.encoder = encoder
        self.pooling = pooling
        self.pooler = initialise(nn.Linear(config.hidden, config.hidden))
        self.activation = {"tanh": torch.tanh, "relu": torch.relu}[activation]  # DistilBERT's heads use ReLU
        self.dropout = Dropout(config.dropout)
        self.output = initialise(nn.Linear(config.hidden, outputs))

    def forward(self, ids: Tensor, mask: Tensor, segments: Tensor | None = None) -> Tensor:
        if self.pooling == "cls":
            x = self.encoder(ids, mask, segments, scored=mask.cumsum(1) == 1)  # (B, H)
        else:
            x = self.encoder(ids, mask, segments).sum(1) / mask.sum(1, keepdim=True).to(ids.device, non_blocking=True)
        return self.output(self.dropout(self.activation(self.pooler(x))))


# Parts.


def initialise(root: nn.Module) -> nn.Module:
    for module in root.modules():
        if isinstance(module, nn.Linear | nn.Embedding):
            nn.init.normal_(module.weight, std=0.02)
        if isinstance(module, nn.Linear):
            nn.init.zeros_(module.bias)
    return root


class Packing(NamedTuple):
    """Moves between padded rows (B, T, ...) and their real tokens (N, ...)."""

    mask: Tensor  # (B, T)
    real: Tensor  # (N,) positions in the flattened batch

    @classmethod
    def of(cls, mask: Tensor, device: torch.device) -> "Packing":
        return cls(mask.to(device, non_blocking=True), true_positions(mask, device))

    def pack(self, padded: Any) -> Tensor:
        return padded.flatten(0, 1).index_select(0, self.real)

    def places(self) -> Tensor:
        """Each token's position in its row, from 0."""
        return self.pack(self.mask.cumsum(1)) - 1

    def pad(self, packed: Tensor) -> Tensor:
        blank = packed.new_zeros(self.mask.numel(), packed.size(1))
        return blank.index_copy_(0, self.real, packed).unflatten(0, self.mask.shape)


def true_positions(mask: Tensor, device: torch.device) -> Tensor:
    return mask.flatten().nonzero().squeeze(1).to(device, non_blocking=True)


def is_eager_cpu(x: Tensor) -> bool:
    return x.device.type == "cpu" and not torch.compiler.is_compiling()


class Dropout(nn.Dropout):
    """nn.Dropout, several times faster on a CPU: four decisions are cut from each 64-bit random number.

    The rate is rounded to a multiple of 1 / 65,536, and torch.manual_seed governs the draw as usual.
    """

    @property
    def rate(self) -> float:
        return self.p if self.training else 0.0

    def forward(self, x: Tensor) -> Tensor:
        dropped = round(self.rate * 2**16)
        if not (is_eager_cpu(x) and 0 < dropped < 2**16):
            return super().forward(x)
        source = np.random.SFC64(int(torch.randint(2**62, ())))
        draws = source.random_raw(x.numel() // 4 + 1).view(np.uint16)[: x.numel()]
        keep = torch.from_numpy((draws >= dropped).view(np.uint8)).view(x.shape)
        return (x * keep).mul_(2**16 / (2**16 - dropped))
