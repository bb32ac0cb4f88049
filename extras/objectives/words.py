"""--objective mlm_whole_word and mlm_span: MLM that hides all pieces of a word, or of a run of words, together.

Shapes are as in objectives.py.
"""

import dataclasses
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Generator, Tensor

from extras.objectives.base import System
from objectives import IGNORE, Vocabulary, choose, random_order, replace, round_at_random, uniform

SPAN_P = 0.2  # SpanBERT's geometric distribution, whose mean is 3.8 words
LONGEST_SPAN = 10
Corrupted = tuple[Tensor, Tensor]  # the ids and the labels


@dataclass(frozen=True)
class Words:
    """A word is a run of letters and digits with no space in it, however it was cut. Other tokens stand alone."""

    joins_left: Tensor  # for each id: whether it may continue a word
    joins_right: Tensor  # whether a word may go on after it
    is_space: Tensor  # and whether it is a bare space, which goes with whatever follows

    @classmethod
    def from_texts(cls, texts: Sequence[str | None]) -> "Words":
        def is_letter(character: str) -> bool:  # a stray byte decodes to U+FFFD
            return character == "\ufffd" or unicodedata.category(character)[0] in "LMN"

        left = [bool(text and is_letter(text[0])) for text in texts]
        right = [bool(text and is_letter(text[-1])) for text in texts]
        return cls(torch.tensor(left), torch.tensor(right), torch.tensor([text == " " for text in texts]))

    def starts(self, ids: Tensor, vocab: Vocabulary) -> Tensor:
        """True on the first token of each word."""
        previous = ids.roll(1, dims=1)
        return vocab.is_text[ids] & ~(self.joins_left[ids] & self.joins_right[previous] | self.is_space[previous])


def whole_word(ids: Tensor, vocab: Vocabulary, words: Words, rng: Generator, rate: float = 0.15) -> Corrupted:
    """the kit ten sat -> the <mask> <mask> sat"""
    starts = words.starts(ids, vocab)
    chosen = choose(starts, rate, rng)
    return mask_together(ids, spread(chosen, starts) & vocab.is_text[ids], chosen, vocab, rng)


def span(ids: Tensor, vocab: Vocabulary, words: Words, rng: Generator, rate: float = 0.15) -> Corrupted:
    """the kit ten sat down -> the <mask> <mask> <mask> down"""
    starts = words.starts(ids, vocab)
    weights = (1 - SPAN_P) ** torch.arange(LONGEST_SPAN)
    lengths = 1 + torch.bucketize(uniform(starts, rng), (weights.cumsum(0) / weights.sum())[:-1])
    inside, opens, _ = place_spans(starts, lengths, rate, rng)
    return mask_together(ids, spread(inside, starts) & vocab.is_text[ids], opens, vocab, rng)


def mask_together(ids: Tensor, chosen: Tensor, opens: Tensor, vocab: Vocabulary, rng: Generator) -> Corrupted:
    """MLM's 80% masked, 10% random and 10% kept, drawn once for each group of tokens that `opens`."""
    fate = spread(uniform(opens, rng), opens)
    corrupted = ids.masked_fill(chosen & (fate < 0.8), vocab.mask_id)
    return replace(corrupted, chosen & (fate >= 0.9), vocab, rng), ids.masked_fill(~chosen, IGNORE)


def spread(values: Tensor, starts: Tensor) -> Tensor:
    """Give each position the value at the last start up to it."""
    return values.gather(1, (torch.arange(starts.size(1)) * starts).cummax(1).values)


def place_spans(units: Tensor, lengths: Tensor, rate: float, rng: Generator) -> tuple[Tensor, Tensor, Tensor]:
    """Cover `rate` (at most a half) of each sequence's `units` with spans that do not touch.

    `lengths` holds a draw at each unit. They are used in order, and the last one needed is cut to fit. Returns masks
    of the units inside a span, of those that open one, and of those that have a span of length 0 before them.
    """
    count = units.sum(1, keepdim=True)
    slot = torch.arange(units.size(1))
    budget = round_at_random(rate * count, rng)
    lengths = lengths.gather(1, (~units).long().argsort(dim=1, stable=True)) * (slot < count)  # moved to the front
    before = lengths.cumsum(1) - lengths
    # A span goes into one of the gaps around the units that stay, and no gap takes two.
    is_gap = slot <= count - budget
    used = (before < budget) & is_gap & (slot < count)
    gaps, order = random_order(is_gap, rng)[0].masked_fill(~used, units.size(1)).sort(dim=1, stable=True)
    lengths = (lengths.minimum(budget - before) * used).gather(1, order)
    first = (gaps + lengths.cumsum(1) - lengths) * used  # counted in units; the used ones are still in front

    def marks(at: Tensor, where: Tensor) -> Tensor:
        return torch.zeros(len(units), units.size(1) + 1, dtype=torch.int64).scatter_add(1, at, where.long())

    opens = marks(first, lengths > 0)
    closes = marks(first + lengths, lengths > 0)
    number = (units.cumsum(1) - 1).clamp(min=0)
    by_unit = (opens - closes).cumsum(1), opens, marks(first, used & (lengths == 0))
    inside, opening, empty = ((found.gather(1, number) > 0) & units for found in by_unit)
    return inside, opening, empty


class WholeWordMasking(System):
    """Whole-word masking (CamemBERT, Martin et al. 2020)."""

    @cached_property
    def words(self) -> Words:
        return Words.from_texts(self.tokenizer.texts())

    def corrupt(self, ids: Tensor, rng: Generator, progress: float = 0.0) -> Corrupted:
        return whole_word(ids, self.vocab, self.words, rng, self.rate(progress))


class SpanMasking(WholeWordMasking):
    """Span masking (SpanBERT, Joshi et al. 2020)."""

    objective = dataclasses.replace(System.objective, max_rate=0.5)

    def corrupt(self, ids: Tensor, rng: Generator, progress: float = 0.0) -> Corrupted:
        return span(ids, self.vocab, self.words, rng, self.rate(progress))
