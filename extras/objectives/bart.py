"""--objective bart: the encoder reads corrupted text, and a causal decoder of the same size writes the original.

Fine-tuning uses the encoder alone. Shapes are as in model.py.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Generator, Tensor, nn

from data import Rows
from extras.objectives.base import Outputs, System
from extras.objectives.words import place_spans
from model import Config, Dropout, Encoder, Network, Packing, initialise, vocabulary_logits
from objectives import IGNORE, Vocabulary, choose, loss_sum, uniform
from support.cli import UserError
from train import Scored

POISSON_MEAN = 3.0


class BartBatch(NamedTuple):
    ids: Tensor  # corrupted, and maybe shorter
    mask: Tensor  # of the original
    labels: Tensor  # the original's next token
    original: Tensor


class BartMicroBatch(NamedTuple):
    ids: Tensor
    source: Packing
    written: Tensor  # the original, of which the decoder sees all that has a next token
    packing: Packing
    following: Scored


class BartNetwork(Network):
    """The decoder shares the encoder's token embeddings, as its input and as its output matrix."""

    def __init__(self, encoder: Encoder) -> None:
        super().__init__(encoder)
        config = encoder.config
        self.positions = initialise(nn.Embedding(config.max_length, config.hidden))
        self.norm = nn.LayerNorm(config.hidden, config.norm_eps)
        self.dropout = Dropout(config.dropout)
        self.layers = nn.ModuleList(initialise(DecoderLayer(config)) for _ in range(config.layers))

    def forward(self, micro: BartMicroBatch) -> Tensor:
        """Logits of the token after each written one."""
        memory = micro.source.pack(self.encoder(micro.ids, micro.source))
        x = self.decode(memory, micro.source, micro.written, micro.packing)
        table = self.encoder.tokens.weight
        return vocabulary_logits(x.index_select(0, micro.following.tokens), table, table.new_zeros(len(table)))

    def decode(self, memory: Tensor, source: Packing, written: Tensor, packing: Packing) -> Tensor:
        x = self.encoder.tokens(packing.pack(written)) + self.positions(packing.positions)
        x = self.dropout(self.norm(x))
        for layer in self.layers:
            x = layer(x, packing, memory, source)
        return x

    @torch.no_grad()
    def rebuild(self, ids: Tensor, end_id: int, limit: int) -> Tensor:
        """Greedy decoding of one unpadded sequence (1, T), until `end_id` or `limit` tokens."""
        source = Packing.of(torch.ones(ids.shape, dtype=torch.bool), ids.device)
        memory = self.encoder(ids, source.mask, scored=source.mask)
        written = ids[:, :1]
        while written.size(1) < limit and written[0, -1] != end_id:
            packing = Packing.of(torch.ones(written.shape, dtype=torch.bool), ids.device)
            logits = F.linear(self.decode(memory, source, written, packing)[-1], self.encoder.tokens.weight)
            written = torch.cat([written, logits.argmax().view(1, 1)], dim=1)
        return written


class DecoderLayer(nn.Module):
    """Attention to what is written so far, attention to the encoder's output, and a feed-forward network."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.own = Attention(config)
        self.cross = Attention(config)
        self.up = nn.Linear(config.hidden, config.feed_forward)
        self.down = nn.Linear(config.feed_forward, config.hidden)
        self.output_norm = nn.LayerNorm(config.hidden, config.norm_eps)
        self.dropout = Dropout(config.dropout)

    def forward(self, x: Tensor, packing: Packing, memory: Tensor, source: Packing) -> Tensor:
        x = self.own(x, packing, x, packing, causal=True)
        x = self.cross(x, packing, memory, source, causal=False)
        return self.output_norm(x + self.dropout(self.down(F.gelu(self.up(x)))))


class Attention(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.heads = config.heads
        self.query = nn.Linear(config.hidden, config.hidden)
        self.key_value = nn.Linear(config.hidden, 2 * config.hidden)
        self.out = nn.Linear(config.hidden, config.hidden)
        self.norm = nn.LayerNorm(config.hidden, config.norm_eps)
        self.dropout = Dropout(config.dropout)

    def forward(self, x: Tensor, packing: Packing, seen: Tensor, source: Packing, causal: bool) -> Tensor:
        parts = packing.pad(self.query(x)), *source.pad(self.key_value(seen)).chunk(2, dim=2)
        q, k, v = (part.unflatten(2, (self.heads, -1)).transpose(1, 2) for part in parts)  # (B, A, T, D)
        keys = None if causal else source.mask[:, None, None, :]  # padding comes last, so causal attention skips it
        context = F.scaled_dot_product_attention(q, k, v, keys, self.dropout.rate, is_causal=causal)
        return self.norm(x + self.dropout(self.out(packing.pack(context.transpose(1, 2).flatten(2)))))


class Bart(System):
    """Rebuilding corrupted text (BART, Lewis et al. 2020)."""

    objective = dataclasses.replace(System.objective, max_rate=0.5)
    default_rate = 0.3

    def network(self, encoder: Encoder) -> Network:
        if encoder.tokens.embedding_dim != encoder.config.hidden:
            raise UserError("bart's decoder shares the embeddings, and those of --init are narrower than its layers")
        return BartNetwork(encoder)

    def batch(self, sequences: Rows, numbers: Sequence[int], rng: Generator, progress: float = 0.0) -> BartBatch:
        ids = original = torch.from_numpy(sequences.batch(numbers))
        vocab = self.vocab
        pad_id = self.tokenizer.pad_id
        rate = self.rate(progress)
        corruptions = self.settings.corruptions
        if "permute" in corruptions:
            ids = permute_sentences(ids, self.sentence_marks(sequences, numbers, ids), vocab, rng)
        if "rotate" in corruptions:
            ids = rotate(ids, vocab, rng)
        if "infill" in corruptions:
            ids = infill(ids, vocab, pad_id, rng, rate)
        if "delete" in corruptions:
            ids = delete_tokens(ids, vocab, pad_id, rng, rate)
        if "mask" in corruptions:
            ids = mask_tokens(ids, vocab, rng, rate)
        following = F.pad(original[:, 1:], (0, 1), value=pad_id)
        return BartBatch(ids, original != pad_id, following.masked_fill(following == pad_id, IGNORE), original)

    def sentence_marks(self, sequences: Rows, numbers: Sequence[int], ids: Tensor) -> Tensor:
        marks = torch.zeros_like(ids, dtype=torch.bool)
        for mark, row, number in zip(marks, ids, numbers, strict=True):
            stored = (row != self.tokenizer.sep_id).nonzero()[1:, 0]  # without the tokens that Rows.row puts in
            mark[stored[sequences.sentence_starts(number)]] = True
        return marks

    def pack(self, batch: BartBatch) -> BartMicroBatch:
        source = Packing.of(batch.ids != self.tokenizer.pad_id)
        written = batch.labels != IGNORE
        return BartMicroBatch(batch.ids, source, batch.original, Packing.of(written), Scored.of(batch.labels, written))

    def loss_sums(self, network: Network, micro: BartMicroBatch) -> tuple[list[Tensor], Outputs]:
        logits = network(micro)
        return [loss_sum(logits, micro.following.labels)], [(logits, micro.following.labels)]


# BART's five corruptions (Lewis et al. 2020, section 2.2), as pure functions from padded ids to padded ids. Each keeps
# the shape (B, T), makes no sequence longer, and leaves special tokens in their order.


def mask_tokens(ids: Tensor, vocab: Vocabulary, rng: Generator, rate: float) -> Tensor:
    """A B C D -> A _ C D"""
    return ids.masked_fill(choose(vocab.is_text[ids], rate, rng), vocab.mask_id)


def delete_tokens(ids: Tensor, vocab: Vocabulary, pad_id: int, rng: Generator, rate: float) -> Tensor:
    """A B C D -> A C D"""
    return close_up(ids, (ids != pad_id) & ~choose(vocab.is_text[ids], rate, rng), pad_id)


def infill(ids: Tensor, vocab: Vocabulary, pad_id: int, rng: Generator, rate: float) -> Tensor:
    """A B C D -> A _ D, or A _ _ D when the second mask stands for no token. Lengths are Poisson(3)."""
    text = vocab.is_text[ids]
    chances = torch.distributions.Poisson(POISSON_MEAN).log_prob(torch.arange(20.0)).exp()
    inside, opens, empty = place_spans(text, torch.bucketize(uniform(text, rng), chances.cumsum(0)), rate, rng)
    gone = inside & ~opens
    empty &= empty.cumsum(1) <= gone.sum(1, keepdim=True)  # as many as there is room for
    # Two places for each token: a mask that may come before it, and itself.
    doubled = torch.stack([torch.full_like(ids, vocab.mask_id), ids.masked_fill(opens, vocab.mask_id)], dim=2)
    kept = torch.stack([empty, (ids != pad_id) & ~gone], dim=2)
    return close_up(doubled.flatten(1), kept.flatten(1), pad_id)[:, : ids.size(1)]


def permute_sentences(ids: Tensor, starts: Tensor, vocab: Vocabulary, rng: Generator) -> Tensor:
    """A B . C D . -> C D . A B . `starts` is true on the first token of each sentence but the first."""
    text = vocab.is_text[ids]
    sentence = starts.cumsum(1)
    draws = uniform(torch.arange(ids.size(1)) <= sentence[:, -1:], rng)
    places = draws.argsort(dim=1, stable=True)  # whole numbers, so that no two sentences tie
    return reorder(ids, text, places.gather(1, sentence))


def rotate(ids: Tensor, vocab: Vocabulary, rng: Generator) -> Tensor:
    """A B C D -> C D A B"""
    text = vocab.is_text[ids]
    count = text.sum(1, keepdim=True).clamp(min=1)
    first = (torch.rand(count.shape, generator=rng) * count).long()
    return reorder(ids, text, (text.cumsum(1) - 1 - first) % count)


def reorder(ids: Tensor, text: Tensor, keys: Tensor) -> Tensor:
    """Sort each sequence's `text` by its keys (0 to T - 1), within the places that text has."""
    order = keys.masked_fill(~text, ids.size(1)).argsort(dim=1, stable=True)
    return ids.masked_scatter(text, ids.gather(1, order)[text.gather(1, order)])


def close_up(ids: Tensor, kept: Tensor, pad_id: int) -> Tensor:
    return ids.masked_fill(~kept, pad_id).gather(1, (~kept).long().argsort(dim=1, stable=True))
