"""What --kind can name, each with its metrics: one class, a number of any range, several labels, or a tag a word."""

import operator
import re
import statistics
from array import array
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from extras.conll import entity_tags, fitting_runs
from finetune import ACCURACY, CORRELATIONS, Classes, Examples, Kind, Logits, Metric, Scores, likeliest_share
from model import Encoder, Network, initialise
from objectives import IGNORE
from support.cli import counted
from support.tokenizer import Tokenizer

NEXT_WORD = "\n"  # between the words of a text that has a tag for each
ENTITY_PART = re.compile(r"[BIMESLUW]([-_].+)?", re.IGNORECASE)
Names = Sequence[Sequence[str]]  # for each example
LabelSets = Sequence[Sequence[Hashable]]


def fitted_kind(name: str, classes: Sequence[str], train: Examples) -> tuple[Kind, list[Metric]]:
    """With no `train`, the kind is for a stored model, which gives a score in the user's units by itself."""
    metrics = METRICS[name]
    if name == "score":
        scores = [example.label for example in train]
        return AnyRange(statistics.fmean(scores), float(np.std(scores)) or 1.0) if train else AnyRange(), metrics
    if name == "tags":
        return Tags(classes), metrics if marks_entities(classes) else metrics[1:]
    if name == "labels":
        counts = Counter(label for example in train for label in example.label)
        return Labels(classes, [(counts[label] + 0.5) / (len(train) + 1) for label in classes]), metrics
    return Classes(), metrics


def macro_f1(predictions: Sequence[int], labels: Sequence[int]) -> float:
    return labels_macro_f1([[one] for one in predictions], [[one] for one in labels])


# --kind score


@dataclass(frozen=True)
class AnyRange(Scores):
    """STS-B's regression, for numbers of any range. It learns them in deviations from their mean."""

    mean: float = 0.0
    deviation: float = 1.0

    def features(self, examples: Examples, tokenizer: Tokenizer, length: int, for_training: bool) -> list[Any]:
        if for_training:
            examples = [one._replace(label=(one.label - self.mean) / self.deviation) for one in examples]
        return super().features(examples, tokenizer, length, for_training)

    def network(self, encoder: Encoder, classes: Sequence[str], pooling: str) -> Network:
        network = super().network(encoder, classes, pooling)
        network.output = initialise(FullPrecision(encoder.config.hidden, 1))
        return network

    def predictions(self, examples: Examples, features: Sequence[Any], logits: Logits) -> list[Any]:
        return [self.mean + self.deviation * score for score in super().predictions(examples, features, logits)]

    def stored(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """With the scale folded into the last layer, so that an exported model gives the user's units too."""
        weight = self.deviation * weights["output.weight"]
        bias = self.deviation * weights["output.bias"] + self.mean
        return weights | {"output.weight": weight, "output.bias": bias}


class FullPrecision(nn.Linear):
    """bf16 cannot tell 1990 from 1995."""

    def forward(self, x: Tensor) -> Tensor:
        return (x.float() * self.weight).sum(1, keepdim=True) + self.bias  # autocast would catch a matrix product


def mean_error(predictions: Sequence[float], labels: Sequence[float]) -> float:
    return float(np.abs(np.subtract(predictions, labels)).mean())


# --kind labels


@dataclass(frozen=True)
class Labels(Classes):
    """Any number of labels for a text. Each has a logit of its own, and is given if that is above 0."""

    classes: Sequence[str]
    shares: Sequence[float]  # of the training rows that have each label

    trivial = "the most frequent label"

    def features(self, examples: Examples, tokenizer: Tokenizer, length: int, for_training: bool) -> list[Any]:
        """A target lists its labels' numbers, and is filled up with the number after the last."""
        if for_training:
            number_of = {name: number for number, name in enumerate(self.classes)}
            filling = [len(self.classes)] * max(1, *(len(example.label) for example in examples))
            targets = ([*map(number_of.get, one.label), *filling[len(one.label) :]] for one in examples)
            examples = [one._replace(label=target) for one, target in zip(examples, targets, strict=True)]
        return super().features(examples, tokenizer, length, for_training)

    def network(self, encoder: Encoder, classes: Sequence[str], pooling: str) -> Network:
        """Each bias starts at its label's log odds. From 0, the whole network would be spent on saying no to all."""
        network = super().network(encoder, classes, pooling)
        network.get_parameter("output.bias").data.copy_(torch.tensor(self.shares).logit())
        return network

    def loss(self, logits: Tensor, targets: Tensor, mask: Tensor) -> Tensor:
        has_label = logits.new_zeros(len(logits), len(self.classes) + 1).scatter(1, targets, 1.0)[:, :-1]
        return F.binary_cross_entropy_with_logits(logits, has_label)  # both (B, C)

    def guesses(self, train: Examples, examples: Examples) -> list[list[Any]]:
        counts = Counter(label for example in examples for label in example.label or ())
        commonest = [label for label, _ in counts.most_common(1)]
        return [[commonest for _ in examples]]

    def predictions(self, examples: Examples, features: Sequence[Any], logits: Logits) -> list[Any]:
        return [[self.classes[number] for number in np.flatnonzero(one > 0).tolist()] for one in logits]

    def probabilities(self, examples: Examples, features: Sequence[Any], logits: Logits) -> list[Any]:
        return [(1 / (1 + np.exp(-one[one > 0]))).tolist() for one in logits]


def tally(predictions: LabelSets, labels: LabelSets) -> tuple[Counter[Hashable], Counter[Hashable]]:
    """For each label: how often it was rightly given, and how often it was given plus how often it was true."""
    pairs = list(zip(predictions, labels, strict=True))
    right = Counter(name for ours, true in pairs for name in ours if name in true)
    return right, Counter(name for ours, true in pairs for name in [*ours, *true])


def micro_f1(predictions: Names, labels: Names) -> float:
    right, mentions = tally(predictions, labels)
    return 2 * right.total() / max(1, mentions.total())


def labels_macro_f1(predictions: LabelSets, labels: LabelSets) -> float:
    """Over the labels that are given or true anywhere."""
    right, mentions = tally(predictions, labels)
    return sum(2 * right[name] / count for name, count in mentions.items()) / max(1, len(mentions))


# --kind tags


class Words(NamedTuple):
    """A sentence, or as much of a long one as fits a sequence."""

    ids: Sequence[int]
    second: int
    target: "array[int]"  # for each position up to the end of the longest sequence
    sentence: int  # an index into the examples
    firsts: list[int]  # the position of each word's first piece


@dataclass(frozen=True)
class Tags(Kind):
    """A tag for each word, read from the word's first piece, as BERT does for named entities.

    The later pieces are trained too, so that a program that reads every piece finds whole words.
    """

    classes: Sequence[str]

    head = "token"
    trivial = "each word's most frequent tag"

    def features(self, examples: Examples, tokenizer: Tokenizer, length: int, for_training: bool) -> list[Words]:
        number_of = {name: number for number, name in enumerate(self.classes)}
        spaced = (word for one in examples for word in one.text.replace(NEXT_WORD, f"{NEXT_WORD} ").split(NEXT_WORD))
        encoded = tokenizer.encode_starts(spaced, length)
        features = []
        for sentence, example in enumerate(counted(examples, "encoding")):
            # WordPiece drops invisible characters.
            words = [next(encoded) or [tokenizer.unk_id] for _ in example.text.split(NEXT_WORD)]
            tags = iter(example.label if for_training else ())
            for run in fitting_runs(words, length - 2):
                firsts = list(accumulate(map(len, run[:-1]), initial=1))
                ids, second = tokenizer.join([piece for word in run for piece in word])
                target = array("i", [IGNORE]) * len(ids)
                for first, word, tag in zip(firsts, run, tags, strict=False):
                    target[first : first + len(word)] = array("i", [number_of[continuation(tag)]]) * len(word)
                    target[first] = number_of[tag]
                features.append(Words(array("i", ids), second, target, sentence, firsts))
        longest = max(len(feature.ids) for feature in features)
        for feature in features if for_training else []:
            feature.target.extend([IGNORE] * (longest - len(feature.ids)))
        return features

    def network(self, encoder: Encoder, classes: Sequence[str], pooling: str) -> Network:
        """B-X and I-X start with the same weights, so that a word's pieces learn their type together."""
        network = encoder.token_classifier(len(classes))
        weight = network.get_parameter("output.weight").data
        number_of = {name: number for number, name in enumerate(classes)}
        for name, number in number_of.items():
            weight[number] = weight[number_of.get(continuation(name), number)]
        return network

    def loss(self, logits: Tensor, targets: Tensor, mask: Tensor) -> Tensor:
        return F.cross_entropy(logits.flatten(0, 1), targets[:, : logits.size(1)].flatten(), ignore_index=IGNORE)

    def predictions(self, examples: Examples, features: Sequence[Any], logits: Logits) -> list[Any]:
        sentences = by_word(len(examples), features, logits)
        return [[self.classes[int(word.argmax())] for word in words] for words in sentences]

    def probabilities(self, examples: Examples, features: Sequence[Any], logits: Logits) -> list[Any]:
        return [[likeliest_share(word) for word in words] for words in by_word(len(examples), features, logits)]

    def guesses(self, train: Examples, examples: Examples) -> list[list[Any]]:
        """A word that train lacks gets the commonest tag."""
        seen = Counter(pair for one in train for pair in zip(one.text.split(NEXT_WORD), one.label, strict=True))
        tag_of = {word: tag for (word, tag), _ in reversed(seen.most_common())}
        ((commonest, _),) = Counter(tag for one in train or examples for tag in one.label or ()).most_common(1)
        return [[[tag_of.get(word, commonest) for word in one.text.split(NEXT_WORD)] for one in examples]]


def continuation(tag: str) -> str:
    """The tag of a word's later pieces. They begin no entity."""
    return {"B-": "I-", "b-": "i-"}.get(tag[:2], tag[:2]) + tag[2:]


def by_word(sentences: int, features: Sequence[Words], logits: Logits) -> list[list[np.ndarray]]:
    found: list[list[np.ndarray]] = [[] for _ in range(sentences)]
    for feature, own_logits in zip(features, logits, strict=True):
        found[feature.sentence] += list(own_logits[feature.firsts])
    return found


def marks_entities(tags: Sequence[str]) -> bool:
    """Whether they are BIO tags, or of its relatives BIOES, BMES and BILOU."""
    return any(tag[0] in "OoBb" for tag in entity_tags(tags))


def entities(sentences: Names) -> set[tuple[int, int, int, str]]:
    """Each one's sentence, start, end and type. As in CoNLL's evaluator, an I with no B before it starts one.

    Any tag that is no part of an entity, such as _, counts as O.
    """
    found = set()
    for sentence, tags in enumerate(sentences):
        parts = [tag[0].upper() if ENTITY_PART.fullmatch(tag) else "O" for tag in tags]
        start = 0
        for place, (tag, part, following) in enumerate(zip(tags, parts, [*parts[1:], "O"], strict=True)):
            if part in "BIM" and following in "IMEL" and tags[place + 1][2:] == tag[2:]:
                continue
            if part != "O":
                found.add((sentence, start, place, tag[2:]))
            start = place + 1
    return found


def entity_f1(predictions: Names, labels: Names) -> float:
    ours = entities(predictions)
    true = entities(labels)
    return 2 * len(ours & true) / max(1, len(ours) + len(true))


def word_accuracy(predictions: Names, labels: Names) -> float:
    right = sum(sum(map(operator.eq, ours, true)) for ours, true in zip(predictions, labels, strict=True))
    return right / sum(map(len, labels))


METRICS = {
    "class": [ACCURACY, Metric("macro_f1", macro_f1)],
    "score": [*CORRELATIONS, Metric("mean_error", mean_error, scale=1)],
    "labels": [Metric("micro_f1", micro_f1), Metric("macro_f1", labels_macro_f1)],
    "tags": [Metric("entity_f1", entity_f1), Metric("accuracy", word_accuracy)],
}
