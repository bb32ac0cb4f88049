"""A linear probe: ridge regression from a frozen encoder's last layer to each word's tag.

It is solved in closed form, so it has no seed and no setting to tune. Shapes: W words, H hidden, C classes.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from model import Encoder
from support.corpus.tokenizer import Tokenizer
from tools.probe.treebank import Sentence, Treebank, Word

PENALTY = 1.0
BATCH_TOKENS = 4096


class Row(NamedTuple):
    pieces: list[int]
    words: list[int]  # each piece's, counted over all sentences


def rows_of(sentences: Sequence[Sentence], tokenizer: Tokenizer, length: int) -> list[Row]:
    """Words are tokenized one by one, so no piece belongs to two. A long sentence goes on in another row."""
    texts = [[f" {word.form}" if word.is_after_space else word.form for word in sentence] for sentence in sentences]
    distinct = list({text for sentence in texts for text in sentence})
    pieces_of = dict(zip(distinct, tokenizer.encode(distinct), strict=True))
    room = length - 2
    rows = []
    number = 0
    for sentence in texts:
        rows.append(Row([], []))
        for text in sentence:
            pieces = pieces_of[text][:room]
            if len(rows[-1].pieces) + len(pieces) > room:
                rows.append(Row([], []))
            rows[-1].pieces.extend(pieces)
            rows[-1].words.extend(number for _ in pieces)
            number += 1
    return rows


@torch.no_grad()
def features(encoder: Encoder, tokenizer: Tokenizer, sentences: Sequence[Sentence], length: int) -> Tensor:
    """(W, H): the mean of each word's pieces, or zeros if it has none."""
    device = encoder.tokens.weight.device
    count = sum(map(len, sentences))
    sums = torch.zeros(count, encoder.config.hidden)
    pieces = torch.zeros(count)
    rows = sorted(rows_of(sentences, tokenizer, length), key=lambda row: len(row.pieces))
    while rows:
        size = max(1, BATCH_TOKENS // (len(rows[-1].pieces) + 2))
        batch = [rows.pop() for _ in range(min(size, len(rows)))]
        lengths = torch.tensor([len(row.pieces) + 2 for row in batch])[:, None]
        places = torch.arange(int(lengths.max()))
        mask = places < lengths
        ids = torch.full(mask.shape, tokenizer.pad_id)
        ids[mask] = torch.tensor([piece for row in batch for piece in tokenizer.join(row.pieces)[0]])
        hidden = encoder(ids.to(device), mask).cpu()[(places > 0) & (places < lengths - 1)]
        words = torch.tensor([word for row in batch for word in row.words], dtype=torch.int64)
        sums.index_add_(0, words, hidden)
        pieces.index_add_(0, words, torch.ones(len(words)))
    return sums / pieces.clamp(min=1)[:, None]


def ridge(x: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """The weights (H, C) and the bias that fit 1 for a word's class and -1 for the others. The bias is free."""
    x = x.double()
    targets = 2 * F.one_hot(labels).double() - 1
    mean = x.mean(0)
    centred = x - mean
    gram = centred.T @ centred + PENALTY * torch.eye(x.size(1))
    weights = torch.linalg.solve(gram, centred.T @ targets)
    return weights, targets.mean(0) - mean @ weights


def words_of(sentences: Sequence[Sentence]) -> list[Word]:
    return [word for sentence in sentences for word in sentence]


def probed_tags(train: Tensor, tags: Sequence[str | None], dev: Tensor) -> list[str]:
    classes = sorted(set(filter(None, tags)))
    labels = torch.tensor([classes.index(tag) for tag in tags if tag])
    weights, bias = ridge(train[[tag is not None for tag in tags]], labels)
    return [classes[number] for number in (dev.double() @ weights + bias).argmax(1).tolist()]


# What needs no encoder.


def majority_tag(treebank: Treebank, probe: str) -> str:
    ((tag, _),) = Counter(filter(None, (getattr(word, probe) for word in words_of(treebank.train)))).most_common(1)
    return tag


def frequent_tags(treebank: Treebank, probe: str) -> list[str]:
    """For each dev word, the tag that it has most often in training; for a new word, the most frequent of all."""
    seen: dict[str, Counter[str]] = defaultdict(Counter)
    for word in words_of(treebank.train):
        if tag := getattr(word, probe):
            seen[word.form][tag] += 1
    usual = majority_tag(treebank, probe)
    return [seen[word.form].most_common(1)[0][0] if word.form in seen else usual for word in words_of(treebank.dev)]
