"""Holding a user's objective to the rules that training relies on. Each message names the rule that was broken."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Generator, Tensor

from objectives import IGNORE, Vocabulary

Corrupt = Callable[[Tensor, Vocabulary, Generator], Any]


def broken_rule(corrupt: Corrupt, classes: int, ids: Tensor, vocab: Vocabulary) -> str | None:
    """On one batch. `classes` is 0 for the vocabulary."""
    own_ids = ids.clone()
    own_vocab = copy.deepcopy(vocab)
    result = corrupt(own_ids, own_vocab, Generator().manual_seed(0))
    if not isinstance(result, tuple | list) or len(result) != 2 or not all(isinstance(x, Tensor) for x in result):
        return "shapes: it must return two tensors, the corrupted ids and the labels"
    corrupted, labels = (tensor.clone() for tensor in result)
    for name, tensor in {"corrupted ids": corrupted, "labels": labels}.items():
        if tensor.shape != ids.shape:
            return f"shapes: its {name} have shape {tuple(tensor.shape)}, and must have the ids', {tuple(ids.shape)}"
        if tensor.dtype != torch.int64:
            return f"shapes: its {name} are {tensor.dtype}, and must be torch.int64, as .long() gives"

    tables = [name for name, value in vars(vocab).items() if isinstance(value, Tensor)]
    if not own_ids.equal(ids) or not all(getattr(own_vocab, name).equal(getattr(vocab, name)) for name in tables):
        return "purity: it changed an argument in place; work on a copy, such as ids.clone()"
    again = corrupt(own_ids, own_vocab, Generator().manual_seed(0))
    if not (again[0].equal(corrupted) and again[1].equal(labels)):
        return "purity: the same arguments gave another result; keep no state, and draw only with generator=rng"

    special = ~vocab.is_text[ids]
    if (corrupted != ids)[special].any():
        return "special tokens: it changed one, or padding; leave ids as they are where vocab.is_text[ids] is false"
    if (labels != IGNORE)[special].any():
        return "special tokens: it scored one, or padding; the label is IGNORE where vocab.is_text[ids] is false"
    written = corrupted[(corrupted != ids) & (corrupted != vocab.mask_id)]
    if len(foreign := written[~torch.isin(written, vocab.text_ids)]):
        return f"special tokens: it wrote id {int(foreign[0])}; write only vocab.mask_id or one of vocab.text_ids"

    scored = labels[labels != IGNORE]
    count = classes or len(vocab.is_text)
    if len(outside := scored[(scored < 0) | (scored >= count)]):
        return f"label range: it gave the label {int(outside[0])}; labels run from 0 to {count - 1}, or are IGNORE"
    return None
