"""--kind tags: a tag for each word, read from the word's first piece, as BERT does for named entities."""

import re
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch.nn.functional as F
from torch import Tensor, nn

from model import Encoder
from objectives import IGNORE
from support.corpus.tokenizer import Tokenizer
from support.progress import counted
from support.seams.kind import NEXT_WORD, Example, Kind, likeliest_share

Names = Sequence[Sequence[str]]  # for each sentence


class Words(NamedTuple):
    """A sentence, or as much of a long one as fits a row."""

    ids: Sequence[int]
    second: int
    target: Sequence[int]  # for each position up to the longest that a row may have
    sentence: int  # an index into the examples
    firsts: list[int]  # the position of each word's first piece


@dataclass(frozen=True)
class Tags(Kind):
    classes: Sequence[str] = ()

    head = "token"

    def fitted(self, classes: Sequence[str], train: Sequence[Example]) -> Kind:
        return replace(self, classes=classes)

    def is_scored_by(self, metric: str) -> bool:
        return metric == "accuracy" or marks_entities(self.classes)

    def rows(self, examples: Sequence[Example], tokenizer: Tokenizer, length: int, for_training: bool) -> list[Words]:
        number_of = {name: number for number, name in enumerate(self.classes)}
        spaced = (word for one in examples for word in one.text.replace(NEXT_WORD, f"{NEXT_WORD} ").split(NEXT_WORD))
        encoded = tokenizer.encode_starts(spaced, length)
        rows = []
        for sentence, example in enumerate(counted(examples, "encoding")):
            parts: list[tuple[list[int], list[int]]] = [([], [])]  # each one's pieces, and its firsts
            for _ in example.text.split(NEXT_WORD):
                word = next(encoded)[: length - 2] or [tokenizer.unk_id]  # WordPiece drops invisible characters
                if len(parts[-1][0]) + len(word) > length - 2:
                    parts.append(([], []))
                pieces, firsts = parts[-1]
                firsts.append(1 + len(pieces))
                pieces += word
            tags = iter(example.label if for_training else ())
            for pieces, firsts in parts:
                target = array("i", [IGNORE]) * length
                for first, tag in zip(firsts, tags, strict=False):
                    target[first] = number_of[tag]
                ids, second = tokenizer.join(pieces)
                rows.append(Words(array("i", ids), second, target, sentence, firsts))
        return rows

    def network(self, encoder: Encoder, classes: Sequence[str], pooling: str) -> nn.Module:
        return encoder.token_classifier(len(classes))

    def loss(self, logits: Tensor, targets: Tensor, mask: Tensor) -> Tensor:
        return F.cross_entropy(logits.flatten(0, 1), targets[:, : logits.size(1)].flatten(), ignore_index=IGNORE)

    def predictions(self, examples: Sequence[Example], rows: Sequence[Any], logits: Sequence[np.ndarray]) -> list[Any]:
        return [[self.classes[int(word.argmax())] for word in words] for words in by_word(len(examples), rows, logits)]

    def probabilities(
        self, examples: Sequence[Example], rows: Sequence[Any], logits: Sequence[np.ndarray]
    ) -> list[Any]:
        return [[likeliest_share(word) for word in words] for words in by_word(len(examples), rows, logits)]


def by_word(sentences: int, rows: Sequence[Words], logits: Sequence[np.ndarray]) -> list[list[np.ndarray]]:
    found: list[list[np.ndarray]] = [[] for _ in range(sentences)]
    for row, row_logits in zip(rows, logits, strict=True):
        found[row.sentence] += list(row_logits[row.firsts])
    return found


def marks_entities(tags: Sequence[str]) -> bool:
    """Whether they are BIO tags, or of its relatives BIOES and BILOU."""
    return "O" in tags and all(re.fullmatch(r"O|[BIESLU]([-_].+)?", tag) for tag in tags)


def entities(sentences: Names) -> set[tuple[int, int, int, str]]:
    """Each one's sentence, start, end and type. As in CoNLL's evaluator, an I with no B before it starts one."""
    found = set()
    for sentence, tags in enumerate(sentences):
        start = 0
        for place, (tag, following) in enumerate(zip(tags, [*tags[1:], "O"], strict=True)):
            if tag[0] in "BI" and following[0] in "IEL" and following[2:] == tag[2:]:
                continue
            if tag != "O":
                found.add((sentence, start, place, tag[2:]))
            start = place + 1
    return found


def entity_f1(predictions: Names, labels: Names) -> float:
    ours = entities(predictions)
    true = entities(labels)
    return 2 * len(ours & true) / max(1, len(ours) + len(true))


def accuracy(predictions: Names, labels: Names) -> float:
    pairs = [pair for sentence in zip(predictions, labels, strict=True) for pair in zip(*sentence, strict=True)]
    return sum(ours == true for ours, true in pairs) / len(pairs)


METRICS = {"entity_f1": entity_f1, "accuracy": accuracy}
