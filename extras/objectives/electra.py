"""--objective electra: a small generator fills in masked tokens, and the encoder finds those that differ.

The encoder is the discriminator, so it is what gets fine-tuned. Shapes are as in model.py, with V for the vocabulary.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Generator, Tensor, nn

from data import Rows
from extras.objectives.base import Outputs, System
from model import Encoder, Network, Packing, initialise, vocabulary_logits
from objectives import IGNORE, choose, loss_sum, uniform
from train import Scored, count_scored

DISCRIMINATOR_WEIGHT = 50
SHRINK = 4  # the generator has the encoder's depth, and about a quarter of its heads and width


class ElectraBatch(NamedTuple):
    ids: Tensor  # masked
    mask: Tensor
    labels: Tensor
    text: Tensor  # what the discriminator is scored on
    draws: Tensor  # from [0, 1), one for each sample, so that samples do not depend on ranks or micro-batches


class ElectraMicroBatch(NamedTuple):
    ids: Tensor
    draws: Tensor
    packing: Packing
    masked: Scored
    text: Scored  # both have the original tokens as their labels


def sample(logits: Tensor, draws: Tensor, allowed: Tensor) -> Tensor:
    """For each of (S, V) logits, the `allowed` id at which the running sum of the softmax passes its draw."""
    running = logits.detach().index_select(1, allowed).float().softmax(1).cumsum(1)
    passed = torch.searchsorted(running, draws[:, None] * running[:, -1:], right=True).squeeze(1)
    return allowed[passed.clamp(max=len(allowed) - 1)]


class SmallGenerator(nn.Module):
    """A narrow masked language model with no embeddings of its own: it reads and writes through the encoder's."""

    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        config = encoder.config
        heads = max(1, round(config.heads / SHRINK))
        hidden = heads * max(1, config.hidden // max(config.heads, SHRINK))
        narrow = dataclasses.replace(config, vocab_size=1, hidden=hidden, heads=heads, feed_forward=4 * hidden)
        self.project = initialise(nn.Linear(config.hidden, hidden))
        self.body = type(encoder)(narrow)
        for name in ("tokens", "positions", "segments", "norm", "project"):  # all that `embed` uses
            setattr(self.body, name, None)
        self.transform = initialise(nn.Linear(hidden, encoder.tokens.embedding_dim))
        self.norm = nn.LayerNorm(encoder.tokens.embedding_dim, config.norm_eps)
        self.bias = nn.Parameter(torch.zeros(config.vocab_size))

    def forward(self, encoder: Encoder, ids: Tensor, packing: Packing, scored: Tensor) -> Tensor:
        x = self.body.encode(self.project(encoder.embed(ids, packing)), packing, scored)
        return vocabulary_logits(self.norm(F.gelu(self.transform(x))), encoder.tokens.weight, self.bias)


class ElectraNetwork(Network):
    text_ids: Tensor

    def __init__(self, encoder: Encoder, text_ids: Tensor) -> None:
        super().__init__(encoder)
        self.generator = SmallGenerator(encoder)
        self.dense = initialise(nn.Linear(encoder.config.hidden, encoder.config.hidden))
        self.output = initialise(nn.Linear(encoder.config.hidden, 1))
        self.register_buffer("text_ids", text_ids.clone(), persistent=False)

    def forward(self, micro: ElectraMicroBatch) -> tuple[Tensor, Tensor, Tensor]:
        """The generator's logits on masked tokens, the ids with its samples, and the discriminator's on the text."""
        ids, draws, packing, masked, text = micro
        guesses = self.generator(self.encoder, ids, packing, masked.tokens)
        places = packing.real[masked.tokens]  # in the flattened batch
        samples = sample(guesses, draws.flatten()[places], self.text_ids)
        filled = ids.flatten().index_copy(0, places, samples).view_as(ids)
        return guesses, filled, self.output(F.gelu(self.dense(self.encoder(filled, packing, scored=text.tokens))))


class Electra(System):
    """Replaced token detection (ELECTRA, Clark et al. 2020)."""

    heads = {"": (), "discriminator_": ("original", "replaced")}

    def network(self, encoder: Encoder) -> Network:
        return ElectraNetwork(encoder, self.vocab.text_ids)

    def corrupt(self, ids: Tensor, rng: Generator, progress: float = 0.0) -> tuple[Tensor, Tensor]:
        chosen = choose(self.vocab.is_text[ids], self.rate(progress), rng)
        return ids.masked_fill(chosen, self.vocab.mask_id), ids.masked_fill(~chosen, IGNORE)

    def batch(self, sequences: Rows, numbers: Sequence[int], rng: Generator, progress: float = 0.0) -> ElectraBatch:
        ids, mask, labels = super().batch(sequences, numbers, rng, progress)
        masked = labels != IGNORE
        return ElectraBatch(ids, mask, labels, masked | self.vocab.is_text[ids], uniform(masked, rng))

    def counts(self, batch: ElectraBatch) -> list[int]:
        return [count_scored(batch.labels), max(1, int(batch.text.sum()))]

    def pack(self, batch: ElectraBatch) -> ElectraMicroBatch:
        original = torch.where(batch.labels == IGNORE, batch.ids, batch.labels)
        text = Scored.of(original.masked_fill(~batch.text, IGNORE), batch.mask)
        masked = Scored.of(batch.labels, batch.mask)
        return ElectraMicroBatch(batch.ids, batch.draws, Packing.of(batch.mask), masked, text)

    def loss_sums(self, network: Network, micro: ElectraMicroBatch) -> tuple[list[Tensor], Outputs]:
        guesses, filled, verdicts = network(micro)
        hidden = micro.masked.labels
        original = micro.text.labels
        seen = micro.packing.pack(filled)[micro.text.tokens]
        replaced = (seen != original).long().masked_fill(original == IGNORE, IGNORE)  # a right sample is original
        sums = [loss_sum(guesses, hidden), DISCRIMINATOR_WEIGHT * loss_sum(verdicts, replaced)]
        return sums, [(guesses, hidden), (verdicts, replaced)]
