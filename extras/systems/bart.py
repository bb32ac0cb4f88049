"""--objective bart: the encoder reads corrupted text, and a causal decoder of the same size writes the original.

Fine-tuning uses the encoder alone. The corruptions are in noise.py, and shapes are as in model.py.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Generator, Tensor, nn

from data import Rows
from extras.systems import noise
from model import Config, Dropout, Encoder, Packing, initialise, vocabulary_logits
from objectives import IGNORE, loss_sum
from support.cli import UserError
from support.seams.task import Outputs, Scored, Task

CORRUPTIONS = ("permute", "rotate", "infill", "delete", "mask")  # in the order in which they are applied


class BartBatch(NamedTuple):
    ids: Tensor  # corrupted, and maybe shorter
    mask: Tensor  # of the original
    labels: Tensor  # the original's next token
    original: Tensor


class BartInputs(NamedTuple):
    ids: Tensor
    source: Packing
    written: Tensor  # the original, of which the decoder sees all that has a next token
    rows: Packing
    following: Scored


class BartNetwork(nn.Module):
    """The decoder shares the encoder's token embeddings, as its input and as its output matrix."""

    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        config = encoder.config
        self.encoder = encoder
        self.positions = initialise(nn.Embedding(config.max_length, config.hidden))
        self.norm = nn.LayerNorm(config.hidden, config.norm_eps)
        self.dropout = Dropout(config.dropout)
        self.layers = nn.ModuleList(initialise(DecoderLayer(config)) for _ in range(config.layers))

    def forward(self, inputs: BartInputs) -> Tensor:
        """Logits of the token after each written one."""
        memory = inputs.source.pack(self.encoder(inputs.ids, inputs.source))
        x = self.decode(memory, inputs.source, inputs.written, inputs.rows)
        table = self.encoder.tokens.weight
        return vocabulary_logits(x.index_select(0, inputs.following.tokens), table, table.new_zeros(len(table)))

    def decode(self, memory: Tensor, source: Packing, written: Tensor, rows: Packing) -> Tensor:
        x = self.encoder.tokens(rows.pack(written)) + self.positions(rows.positions)
        x = self.dropout(self.norm(x))
        for layer in self.layers:
            x = layer(x, rows, memory, source)
        return x

    @torch.no_grad()
    def rebuild(self, ids: Tensor, end_id: int, limit: int) -> Tensor:
        """Greedy decoding of one unpadded row (1, T), until `end_id` or `limit` tokens."""
        source = Packing.of(torch.ones(ids.shape, dtype=torch.bool), ids.device)
        memory = self.encoder(ids, source.mask, scored=source.mask)
        written = ids[:, :1]
        while written.size(1) < limit and written[0, -1] != end_id:
            rows = Packing.of(torch.ones(written.shape, dtype=torch.bool), ids.device)
            logits = F.linear(self.decode(memory, source, written, rows)[-1], self.encoder.tokens.weight)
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

    def forward(self, x: Tensor, rows: Packing, memory: Tensor, source: Packing) -> Tensor:
        x = self.own(x, rows, x, rows, causal=True)
        x = self.cross(x, rows, memory, source, causal=False)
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

    def forward(self, x: Tensor, rows: Packing, seen: Tensor, seen_rows: Packing, causal: bool) -> Tensor:
        parts = rows.pad(self.query(x)), *seen_rows.pad(self.key_value(seen)).chunk(2, dim=2)
        q, k, v = (part.unflatten(2, (self.heads, -1)).transpose(1, 2) for part in parts)  # (B, A, T, D)
        keys = None if causal else seen_rows.mask[:, None, None, :]  # padding comes last, so causal attention skips it
        context = F.scaled_dot_product_attention(q, k, v, keys, self.dropout.rate, is_causal=causal)
        return self.norm(x + self.dropout(self.out(rows.pack(context.transpose(1, 2).flatten(2)))))


class Bart(Task):
    """Rebuilding corrupted text (BART, Lewis et al. 2020)."""

    default_rate = 0.3
    max_rate = 0.5

    def network(self, encoder: Encoder) -> nn.Module:
        if encoder.tokens.embedding_dim != encoder.config.hidden:
            raise UserError("bart's decoder shares the embeddings, and those of --init are narrower than its layers")
        return BartNetwork(encoder)

    def batch(self, rows: Rows, numbers: Sequence[int], rng: Generator) -> BartBatch:
        ids = original = torch.from_numpy(rows.batch(numbers))
        vocab = self.vocab
        pad_id = self.tokenizer.pad_id
        asked = self.settings.corruptions
        if "permute" in asked:
            ids = noise.permute_sentences(ids, self.sentence_marks(rows, numbers, ids), vocab, rng)
        if "rotate" in asked:
            ids = noise.rotate(ids, vocab, rng)
        if "infill" in asked:
            ids = noise.infill(ids, vocab, pad_id, rng, self.rate)
        if "delete" in asked:
            ids = noise.delete_tokens(ids, vocab, pad_id, rng, self.rate)
        if "mask" in asked:
            ids = noise.mask_tokens(ids, vocab, rng, self.rate)
        following = F.pad(original[:, 1:], (0, 1), value=pad_id)
        return BartBatch(ids, original != pad_id, following.masked_fill(following == pad_id, IGNORE), original)

    def sentence_marks(self, rows: Rows, numbers: Sequence[int], ids: Tensor) -> Tensor:
        marks = torch.zeros_like(ids, dtype=torch.bool)
        for mark, row, number in zip(marks, ids, numbers, strict=True):
            stored = (row != self.tokenizer.sep_id).nonzero()[1:, 0]  # without the tokens that Rows.row puts in
            mark[stored[rows.sentence_starts(number)]] = True
        return marks

    def pack(self, part: BartBatch, whole: BartBatch) -> BartInputs:
        source = Packing.of(part.ids != self.tokenizer.pad_id)
        written = part.labels != IGNORE
        return BartInputs(part.ids, source, part.original, Packing.of(written), Scored.of(part.labels, written))

    def loss_sums(self, network: nn.Module, inputs: BartInputs) -> tuple[list[Tensor], Outputs]:
        logits = network(inputs)
        return [loss_sum(logits, inputs.following.labels)], [(logits, inputs.following.labels)]
