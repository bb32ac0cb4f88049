"""--objective mlm_nsp and mlm_sop: MLM on a pair of segments, plus a binary question about the pair.

A sequence is cut in two at a random sentence boundary, or at a random token if it holds one sentence.
"""

import random
from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Generator, Tensor, nn

from data import Rows
from extras.objectives.base import Outputs, System
from model import Encoder, MaskedLM, Network, Packing, initialise
from objectives import IGNORE, loss_sum
from support.cli import UserError
from support.tokenizer import pad
from train import Scored, count_scored

Pair = tuple[list[int], list[int], int]  # two segments and their label


class PairBatch(NamedTuple):
    ids: Tensor
    mask: Tensor
    labels: Tensor
    segments: Tensor
    pair_labels: Tensor  # at each sequence's first token


class PairMicroBatch(NamedTuple):
    ids: Tensor
    segments: Tensor
    packing: Packing
    masked: Scored
    pairs: Scored


def text_of(sequences: Rows, number: int) -> list[int]:
    start, stop = sequences.index[number]
    return sequences.corpus.tokens[start:stop].tolist()


def cut_in_two(sequences: Rows, number: int, rng: random.Random) -> tuple[list[int], list[int]]:
    text = text_of(sequences, number)
    at = rng.choice(sequences.sentence_starts(number) or range(1, max(2, len(text))))
    return text[:at], text[at:]


def sentence_order(sequences: Rows, number: int, rng: random.Random) -> Pair:
    """A B, or half the time B A."""
    first, second = cut_in_two(sequences, number, rng)
    return (second, first, 1) if rng.random() < 0.5 else (first, second, 0)


def next_sentence(sequences: Rows, number: int, pool: Rows, room: int, rng: random.Random) -> Pair:
    """A B, or half the time A and the end of a sequence of `pool` from another document. Together they fit `room`.

    That end is cut as B was, and about as long, so that its shape does not give the label away.
    """
    first, second = cut_in_two(sequences, number, rng)
    if rng.random() < 0.5 or not second:
        return first, second, 0
    own = document_range(pool, int(sequences.index[number, 0]))
    for _ in range(10):
        other = rng.randrange(len(pool) - len(own))
        if other >= own.start:
            other += len(own)
        text = text_of(pool, other)
        if not sequences.sentence_starts(number):
            break
        lengths = [len(text) - start for start in (0, *pool.sentence_starts(other))]
        fitting = [length for length in lengths if length <= room - len(first)]
        if fitting:
            closest = min(fitting, key=lambda length: abs(length - len(second)))
            return first, text[-closest:], 1
    return first, text[-len(second) :], 1


def document_range(sequences: Rows, offset: int) -> range:
    """The numbers of the sequences from the document that holds the store's token `offset`."""
    documents = sequences.corpus.documents
    after = documents.searchsorted(offset, "right")
    return range(
        *(bisect_left(sequences.index, edge, key=lambda row: row[0]) for edge in documents[after - 1 : after + 1])
    )


def is_one_document(sequences: Rows) -> bool:
    return len(document_range(sequences, int(sequences.index[0, 0]))) == len(sequences)


class PairNetwork(MaskedLM):
    """MLM's head, and BERT's pooler and one logit on the first token. Fine-tuning starts from that pooler."""

    def __init__(self, encoder: Encoder) -> None:
        super().__init__(encoder)
        self.pooler = initialise(nn.Linear(encoder.config.hidden, encoder.config.hidden))
        self.pair = initialise(nn.Linear(encoder.config.hidden, 1))

    def forward(self, micro: PairMicroBatch) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        """Logits over the vocabulary for the masked tokens, and one for each pair."""
        masked = micro.masked.tokens
        firsts = micro.pairs.tokens
        x = self.encoder(micro.ids, micro.packing, micro.segments, torch.cat([masked, firsts]))
        masked_states, first_states = x.split([len(masked), len(firsts)])
        return self.wide_head(masked_states), self.pair(self.pooler(first_states).tanh())


class SentenceOrder(System):
    """MLM and sentence-order prediction (ALBERT, Lan et al. 2020)."""

    heads = {"": (), "pair_": ("in order", "swapped")}
    segments = 2

    @property
    def length(self) -> int:
        return self.settings.seq_len - len(self.tokenizer.pair_separator)

    def check(self, sequences: Rows) -> None:
        if self.settings.rows != "doc":
            raise UserError(f"{self.settings.objective} cuts pairs from one document: leave --rows full out")

    def network(self, encoder: Encoder) -> Network:
        return PairNetwork(encoder)

    def pairs(self, sequences: Rows, numbers: Sequence[int], rng: random.Random) -> list[Pair]:
        return [sentence_order(sequences, number, rng) for number in numbers]

    def batch(self, sequences: Rows, numbers: Sequence[int], rng: Generator, progress: float = 0.0) -> PairBatch:
        pairs = self.pairs(sequences, numbers, random.Random(int(torch.randint(2**62, (), generator=rng))))
        joined, second_starts = zip(*(self.tokenizer.join(first, second) for first, second, _ in pairs), strict=True)
        ids, mask = map(torch.from_numpy, pad(joined, self.tokenizer.pad_id))
        segments = (torch.arange(ids.size(1)) >= torch.tensor(second_starts)[:, None]).long()
        pair_labels = torch.full_like(ids, IGNORE)
        pair_labels[:, 0] = torch.tensor([label if first and second else IGNORE for first, second, label in pairs])
        corrupted, labels = self.corrupt(ids, rng, progress)
        return PairBatch(corrupted, mask, labels, segments, pair_labels)

    def counts(self, batch: PairBatch) -> list[int]:
        return [count_scored(batch.labels), count_scored(batch.pair_labels)]

    def pack(self, batch: PairBatch) -> PairMicroBatch:
        masked = Scored.of(batch.labels, batch.mask)
        pairs = Scored.of(batch.pair_labels, batch.mask)
        return PairMicroBatch(batch.ids, batch.segments, Packing.of(batch.mask), masked, pairs)

    def loss_sums(self, network: Network, micro: PairMicroBatch) -> tuple[list[Tensor], Outputs]:
        tokens, pairs = network(micro)
        outputs = [(tokens, micro.masked.labels), (pairs, micro.pairs.labels)]
        return [loss_sum(logits, labels) for logits, labels in outputs], outputs


class NextSentence(SentenceOrder):
    """MLM and next-sentence prediction (BERT, Devlin et al. 2019)."""

    heads = {"": (), "pair_": ("next", "another document")}

    def check(self, sequences: Rows) -> None:
        super().check(sequences)
        if is_one_document(sequences):
            raise UserError("mlm_nsp needs several documents and the corpus has one: prepare it with --split-on")

    def pairs(self, sequences: Rows, numbers: Sequence[int], rng: random.Random) -> list[Pair]:
        pool = (
            sequences.corpus.rows(self.length) if is_one_document(sequences) else sequences
        )  # held-out text may be one document
        return [next_sentence(sequences, number, pool, self.length - 2, rng) for number in numbers]
