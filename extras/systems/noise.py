"""BART's five corruptions (Lewis et al. 2020, section 2.2), as pure functions from padded ids to padded ids.

Each keeps the shape (B, T), makes no row longer, and leaves special tokens in their order.
"""

import torch
from torch import Generator, Tensor

from extras.systems.words import place_spans
from objectives import Vocabulary, choose, uniform

POISSON_MEAN = 3.0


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
    """A B . C D . -> C D . A B . `starts` is true on the first token of each sentence but a row's first."""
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
    """Sort each row's `text` by its keys (0 to T - 1), within the places that text has."""
    order = keys.masked_fill(~text, ids.size(1)).argsort(dim=1, stable=True)
    return ids.masked_scatter(text, ids.gather(1, order)[text.gather(1, order)])


def close_up(ids: Tensor, kept: Tensor, pad_id: int) -> Tensor:
    return ids.masked_fill(~kept, pad_id).gather(1, (~kept).long().argsort(dim=1, stable=True))
