"""The BERT encoder, its sizes and its heads (the paper's section 3 and appendix C.1).

Post-LayerNorm, learned positions, GELU. Callers pass padded ids and a mask. Inside, the real tokens of all
sequences are packed into one matrix, so no linear layer works on padding. Finding those tokens would make a GPU
wait, so the mask may stay on the CPU, or its `Packing` may be made ahead and passed in its place.

The model comes first, then its heads and parts. The last section holds faster ways to the same numbers.

Shapes: B sequences, T tokens with padding, N real tokens in the batch, S scored tokens, H hidden, A heads, D = H / A.
"""

from __future__ import annotations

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
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"tanh": torch.tanh, "relu": torch.relu, "gelu": F.gelu}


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
    def of_size(cls, size: str, vocab_size: int, **settings: Any) -> Config:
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
    config_type = Config  # a subclass may have more settings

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

    def forward(self, ids: Tensor, mask: Mask, segments: Tensor | None = None, scored: Tensor | None = None) -> Tensor:
        """From ids (B, T) to hidden states (B, T, H), which are zero on padding.

        `scored` selects the S tokens whose states (S, H) are returned instead. As with any index in PyTorch, it may
        be boolean, (B, T), or a list of indices, (S,), which count the N real tokens.
        """
        packing = Packing.of(mask, ids.device)
        x = self.embed(ids, packing, segments)  # (N, H)
        if scored is None:
            return packing.pad(self.encode(x, packing))
        return self.encode(x, packing, keep=as_indices(scored, mask, ids.device))

    def embed(self, ids: Tensor, packing: Packing, segments: Tensor | None = None) -> Tensor:
        """The sum of the token, position and segment embeddings."""
        x = self.tokens(packing.pack(ids))
        if self.positions is not None:
            x = x + self.positions(packing.positions + self.config.first_position)
        if self.segments is not None:
            if segments is None or self.config.segments == 1:
                x = x + self.segments.weight[0]
            else:
                x = x + self.segments(packing.pack(segments))
        return self.dropout(self.norm(x))

    def encode(self, x: Tensor, packing: Packing, keep: Tensor | None = None) -> Tensor:
        *lower, last = self.layers
        for layer in lower:
            x = layer(x, packing)
        return last(x, packing, keep)

    # The parts of heads in which published encoders differ.

    def head_layers(self) -> tuple[nn.Module, nn.Module]:
        """The dense layer and the norm that lead from a hidden state back to the token embeddings."""
        width = self.tokens.embedding_dim
        return initialise(nn.Linear(self.config.hidden, width)), nn.LayerNorm(width, self.config.norm_eps)

    def sequence_classifier(self, outputs: int, pooling: str) -> Network:
        activation = "tanh" if self.config.segments else "relu"  # DistilBERT, which has no segments, uses ReLU
        return SequenceClassifier(self, outputs, pooling, activation)

    def token_classifier(self, outputs: int) -> Network:
        return TokenClassifier(self, outputs)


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

    def forward(self, x: Tensor, packing: Packing, keep: Tensor | None = None) -> Tensor:
        context = self.attend(x, packing)  # (N, H)
        if keep is not None:  # tokens never meet again after the last attention, so unscored ones can go
            x, context = x.index_select(0, keep), context.index_select(0, keep)  # (S, H)
        x = self.attention_norm(x + self.dropout(self.attention_out(context)))
        return self.output_norm(x + self.dropout(self.feed_forward(x)))

    def attend(self, x: Tensor, packing: Packing, rotate: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        """`attention` within each sequence, by the device's fastest way. `rotate` is for rotary positions."""
        qkv = self.qkv(x)  # (N, 3H)
        return self_attention(qkv if rotate is None else rotate(qkv), packing, self.heads, self.dropout)

    def feed_forward(self, x: Tensor) -> Tensor:
        return self.down(F.gelu(self.up(x)))


def attention(qkv: Tensor, mask: Tensor | None, heads: int, dropout: Dropout) -> Tensor:
    """softmax(q k^T / sqrt(D)) v, from (B, T, 3H) to (B, T, H). `mask` is true on the keys that are seen."""
    q, k, v = split_heads(qkv, heads)  # (B, A, T, D)
    scores = (q * q.size(-1) ** -0.5) @ k.transpose(2, 3)  # (B, A, T, T)
    if mask is not None:
        scores = scores + torch.where(mask, 0.0, torch.finfo(scores.dtype).min).to(scores.dtype)
    context = dropout(scores.softmax(-1)) @ v  # (B, A, T, D)
    return context.transpose(1, 2).flatten(2)


def split_heads(qkv: Tensor, heads: int) -> list[Tensor]:
    return [part.unflatten(2, (heads, -1)).transpose(1, 2) for part in qkv.chunk(3, dim=2)]


# Heads. Each takes the encoder's inputs and returns logits.


class Network(nn.Module):
    """An encoder under a head."""

    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        self.encoder = encoder


class TokenClassifier(Network):
    """Dropout and one linear layer: the head of the five simple objectives, and of SQuAD."""

    def __init__(self, encoder: Encoder, outputs: int) -> None:
        super().__init__(encoder)
        self.dropout = Dropout(encoder.config.dropout)
        self.output = initialise(nn.Linear(encoder.config.hidden, outputs))

    def forward(self, ids: Tensor, mask: Mask, segments: Tensor | None = None, scored: Tensor | None = None) -> Tensor:
        return self.head(self.encoder(ids, mask, segments, scored))

    def head(self, x: Tensor) -> Tensor:
        return self.output(self.dropout(x))


class MaskedLM(Network):
    """BERT's transform, then the token embeddings as the output matrix. Pass `scored`: the vocabulary is large."""

    def __init__(self, encoder: Encoder, wide: bool = False) -> None:
        super().__init__(encoder)
        self.wide = wide  # whether to return `wide_head`'s logits, which is faster where only the loss is wanted
        self.transform, self.norm = encoder.head_layers()
        self.bias = nn.Parameter(torch.zeros(encoder.config.vocab_size))

    def forward(self, ids: Tensor, mask: Mask, segments: Tensor | None = None, scored: Tensor | None = None) -> Tensor:
        x = self.encoder(ids, mask, segments, scored)
        return self.wide_head(x) if self.wide else self.head(x)

    def head(self, x: Tensor) -> Tensor:
        return self.wide_head(x)[..., : len(self.bias)]

    def wide_head(self, x: Tensor) -> Tensor:
        """The logits, with the few that `vocabulary_logits` adds. Those change no loss, and cutting them takes time."""
        return vocabulary_logits(self.norm(F.gelu(self.transform(x))), self.encoder.tokens.weight, self.bias)


class SequenceClassifier(Network):
    """One vector for each sequence, BERT's pooler and a linear layer."""

    def __init__(self, encoder: Encoder, outputs: int, pooling: str = "cls", activation: str = "tanh") -> None:
        super().__init__(encoder)
        if pooling not in ("cls", "mean"):
            raise ValueError(f"pooling is cls or mean, not {pooling!r}")
        config = encoder.config
        self.pooling = pooling
        self.pooler = initialise(nn.Linear(config.hidden, config.hidden))
        self.activation = ACTIVATIONS[activation]
        self.dropout = Dropout(config.dropout)
        self.output = initialise(nn.Linear(config.hidden, outputs))

    def forward(self, ids: Tensor, mask: Mask, segments: Tensor | None = None) -> Tensor:
        x = pooled(self.encoder, ids, mask, segments, self.pooling)
        return self.output(self.dropout(self.activation(self.pooler(x))))


def pooled(encoder: Encoder, ids: Tensor, mask: Mask, segments: Tensor | None, pooling: str) -> Tensor:
    """(B, H): the first token's hidden state (cls), or the mean over the sequence."""
    if pooling == "cls":
        first = mask.starts[:-1] if isinstance(mask, Packing) else mask.cumsum(1) == 1
        return encoder(ids, mask, segments, scored=first)
    lengths = Packing.of(mask, ids.device).starts.diff()
    return encoder(ids, mask, segments).sum(1) / lengths[:, None]


# Parts.


def initialise(root: nn.Module) -> nn.Module:
    for module in root.modules():
        if isinstance(module, nn.Linear | nn.Embedding):
            nn.init.normal_(module.weight, std=0.02)
        if isinstance(module, nn.Linear) and module.bias is not None:
            nn.init.zeros_(module.bias)
    return root


class Packing(NamedTuple):
    """Moves between padded sequences (B, T, ...) and their real tokens (N, ...)."""

    mask: Tensor  # (B, T)
    real: Tensor  # (N,) each token's position in the flattened batch
    positions: Tensor  # (N,) each token's position in its sequence, from 0
    starts: Tensor  # (B + 1,) where each sequence starts among the N tokens, and then N
    flash: bool = False  # whether the device has flash attention

    @classmethod
    def of(cls, mask: Mask, device: torch.device | str = "cpu") -> Packing:
        if isinstance(mask, Packing):
            return mask
        mask = mask.bool()
        real = true_positions(mask, mask.device)
        positions = mask.cumsum(1).flatten()[real] - 1
        starts = F.pad(mask.sum(1).cumsum(0), (1, 0)).int()
        return cls(send(mask, device), send(real, device), send(positions, device), send(starts, device))

    def pack(self, padded: Tensor) -> Tensor:
        return padded.flatten(0, 1).index_select(0, self.real)

    def seen(self, reach: int | None = None) -> Tensor:
        """Which keys each query sees: (B, 1, 1, T), or (B, 1, T, T) within a `reach`."""
        keys = self.mask[:, None, None, :]
        if reach is None:
            return keys
        place = torch.arange(keys.size(3), device=keys.device)
        distance = (place[:, None] - place).abs()
        return keys & (distance <= reach) | (distance == 0)  # so that even padding sees something

    def pad(self, packed: Tensor) -> Tensor:
        blank = packed.new_zeros(self.mask.numel(), packed.size(1))
        return blank.index_copy_(0, self.real, packed).unflatten(0, self.mask.shape)


Mask = Tensor | Packing


def as_indices(scored: Tensor, mask: Mask, device: torch.device) -> Tensor:
    if scored.dim() == 1:
        return scored
    is_real = mask.mask.to(scored.device) if isinstance(mask, Packing) else mask.bool()
    return true_positions(scored[is_real], device)


def true_positions(mask: Tensor, device: torch.device | str = "cpu") -> Tensor:
    return send(mask.flatten().nonzero().squeeze(1), device)


def send(tensor: Tensor, device: torch.device | str) -> Tensor:
    """Only a copy from pinned memory may run behind the program. On MPS any other could read memory that was freed."""
    if tensor.is_cpu and torch.device(device).type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


# Faster ways to the same numbers. None of them is part of the method.

HAS_AMX = bool(torch.cpu.get_capabilities().get("amx_bf16"))  # Intel's matrix units


def self_attention(qkv: Tensor, packing: Packing, heads: int, dropout: Dropout, reach: int | None = None) -> Tensor:
    """What `attention` gives on the padded sequences, from (N, 3H) to (N, H).

    In BERT a token sees its whole sequence. With a `reach`, it sees only that many tokens to each side.
    """
    if reach is not None and not torch.compiler.is_exporting() and reach + 1 >= packing.mask.size(1):
        reach = None  # it sees everything anyway; but an exported graph must serve longer sequences too
    if not KERNELS_EQUAL_ATTENTION:
        return packing.pack(attention(packing.pad(qkv), packing.seen(reach), heads, dropout))
    if packing.flash and suits_flash(qkv.dtype, head_size=qkv.size(1) // (3 * heads)):
        return flash_attention(qkv, packing, heads, dropout, reach)
    if is_eager_cpu(qkv) and reach is None:
        return attention_by_length(qkv, packing, heads, dropout)
    return packing.pack(fused_attention(packing.pad(qkv), packing.seen(reach), heads, dropout))


def fused_attention(qkv: Tensor, mask: Tensor | None, heads: int, dropout: Dropout) -> Tensor:
    """`attention` as one kernel. The CPU's has no dropout, and in bf16 it needs AMX to be the faster way."""
    is_slower = qkv.dtype == torch.bfloat16 and not HAS_AMX and qkv.size(1) <= 512
    if is_eager_cpu(qkv) and (dropout.rate or is_slower):
        return attention(qkv, mask, heads, dropout)
    q, k, v = split_heads(qkv, heads)
    return F.scaled_dot_product_attention(q, k, v, mask, dropout.rate).transpose(1, 2).flatten(2)


def kernels_equal_attention() -> bool:
    """PyTorch's kernels stand in for `attention` only while they give its numbers, so an edit to it always holds."""
    qkv = 2 * torch.randn(1, 512, 48, generator=torch.Generator().manual_seed(0))
    mask = (torch.arange(512) < 500)[None, None, None]
    return torch.allclose(attention(qkv, mask, 2, Dropout(0.0)), fused_attention(qkv, mask, 2, Dropout(0.0)), atol=1e-4)


def is_eager_cpu(x: Tensor) -> bool:
    return x.device.type == "cpu" and not torch.compiler.is_compiling()


def suits_flash(dtype: torch.dtype, head_size: int) -> bool:
    return dtype in (torch.float16, torch.bfloat16) and head_size % 8 == 0 and head_size <= 192


def flash_attention(qkv: Tensor, packing: Packing, heads: int, dropout: Dropout, reach: int | None) -> Tensor:
    """For a GPU: one kernel, with no padding and no mask. Its public wrapper, varlen_attn, has no dropout."""
    q, k, v = qkv.unflatten(1, (3, heads, -1)).unbind(1)  # (N, A, D)
    longest = packing.mask.size(1)
    options = {"is_causal": False, "return_debug_mask": False, "window_size_left": reach, "window_size_right": reach}
    context, *_ = torch.ops.aten._flash_attention_forward(
        q, k, v, packing.starts, packing.starts, longest, longest, dropout.rate, **options
    )
    return context.flatten(1)


def attention_by_length(qkv: Tensor, packing: Packing, heads: int, dropout: Dropout) -> Tensor:
    """For a CPU: neighbouring sequences of about one length attend together, which leaves little padding."""
    groups = length_groups(packing.starts.diff().tolist(), qkv.size(1), heads)
    contexts = []
    for lengths, tokens in zip(groups, qkv.split([sum(lengths) for lengths in groups]), strict=True):
        if min(lengths) == max(lengths):
            context = fused_attention(tokens.unflatten(0, (len(lengths), -1)), None, heads, dropout).flatten(0, 1)
        else:
            group = Packing.of(torch.arange(max(lengths)) < torch.tensor(lengths)[:, None])
            context = group.pack(fused_attention(group.pad(tokens), group.seen(), heads, dropout))
        contexts.append(context)
    return torch.cat(contexts) if len(contexts) > 1 else contexts[0]


def length_groups(lengths: list[int], width: int, heads: int) -> list[list[int]]:
    """A group grows while its padding costs less than another call would, and its scores fit the cache."""
    groups = [lengths[:1]]
    for length in lengths[1:]:
        grown = [*groups[-1], length]
        padding = len(grown) * max(grown) - sum(grown)
        scores = len(grown) * heads * max(grown) ** 2
        if padding * width <= 150_000 and scores <= 600_000:
            groups[-1] = grown
        else:
            groups.append([length])
    return groups


def vocabulary_logits(x: Tensor, table: Tensor, bias: Tensor) -> Tensor:
    """x table^T + bias, widened to a multiple of 64 by logits that never win. At 50,265 a GPU picks slow kernels."""
    extra = -len(table) % 64
    if not extra or is_eager_cpu(x):
        return F.linear(x, table, bias)
    return F.linear(x, F.pad(table, (0, 0, 0, extra)), F.pad(bias, (0, extra), value=-1e4))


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


KERNELS_EQUAL_ATTENTION = kernels_equal_attention()
