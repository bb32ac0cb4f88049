"""What --kind can name, each with its metrics: one class, a number of any range, several labels, or a tag a word."""

import statistics
from array import array
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from extras.finetuning import metrics
from extras.readers.conll import fitting_runs
from finetune import Classes, Examples, Kind, Logits, Scores, Spans, accuracy, likeliest_share
from model import Encoder, Network, initialise
from objectives import IGNORE
from support.cli import counted
from support.tokenizer import Tokenizer
from support.trivial import Guesses

NEXT_WORD = "\n"  # between the words of a text that has a tag for each


def fitted_kind(name: str, classes: Sequence[str], train: Examples) -> tuple[Kind, list[str]]:
    """With the names of its metrics. With no `train` it is for a stored model, which gives the user's units itself."""
    names = list(KINDS[name].metrics)
    if name == "score":
        return AnyRange.fitting(train) if train else AnyRange(), names
    if name == "tags":
        return Tags(classes), names if metrics.marks_entities(classes) else names[1:]
    if name == "labels":
        counts = Counter(label for example in train for label in example.label)
        return Labels(classes, [(counts[label] + 0.5) / (len(train) + 1) for label in classes]), names
    return OwnClasses(), names


def head_of(kind: Kind) -> str:
    """As checkpoints name it."""
    return "span" if isinstance(kind, Spans) else "token" if isinstance(kind, Tags) else "sequence"


class OwnClasses(Classes):
    metrics = {"accuracy": accuracy, "macro_f1": metrics.macro_f1}


# --kind score


@dataclass(frozen=True)
class AnyRange(Scores):
    """Regression for numbers of any range. It learns them in deviations from their mean.

    Otherwise the first steps would go into moving all outputs to that mean, which can undo what was pretrained.
    """

    mean: float = 0.0
    deviation: float = 1.0

    metrics = Scores.metrics | {"mean_error": metrics.mean_error}

    @classmethod
    def fitting(cls, train: Examples) -> "AnyRange":
        scores = [example.label for example in train]
        return cls(statistics.fmean(scores), float(np.std(scores)) or 1.0)

    @classmethod
    def score(cls, metric: str, predictions: Any, labels: Any) -> float:
        """The error is in the user's units, and not in points."""
        return (1 if metric == "mean_error" else 100) * cls.metrics[metric](predictions, labels)

    def features(self, examples: Examples, tokenizer: Tokenizer, length: int, for_training: bool) -> list[Any]:
        if for_training:
            examples = [one._replace(label=(one.label - self.mean) / self.deviation) for one in examples]
        return super().features(examples, tokenizer, length, for_training)

    def network(self, encoder: Encoder, classes: Sequence[str], pooling: str = "cls") -> Network:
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


# --kind labels


@dataclass(frozen=True)
class Labels(Classes):
    """Any number of labels for a text. Each has a logit of its own, and is given if that is above 0."""

    classes: Sequence[str]
    shares: Sequence[float]  # of the training rows that have each label

    metrics = {"micro_f1": metrics.micro_f1, "macro_f1": metrics.labels_macro_f1}

    def features(self, examples: Examples, tokenizer: Tokenizer, length: int, for_training: bool) -> list[Any]:
        """A target lists its labels' numbers, and is filled up with the number after the last."""
        if for_training:
            number_of = {name: number for number, name in enumerate(self.classes)}
            filling = [len(self.classes)] * max(1, *(len(example.label) for example in examples))
            targets = ([*map(number_of.get, one.label), *filling[len(one.label) :]] for one in examples)
            examples = [one._replace(label=target) for one, target in zip(examples, targets, strict=True)]
        return super().features(examples, tokenizer, length, for_training)

    def network(self, encoder: Encoder, classes: Sequence[str], pooling: str = "cls") -> Network:
        """Each bias starts at its label's log odds. From 0, the whole network would be spent on saying no to all."""
        network = super().network(encoder, classes, pooling)
        network.get_parameter("output.bias").data.copy_(torch.tensor(self.shares).logit())
        return network

    def loss(self, logits: Tensor, targets: Tensor, mask: Tensor) -> Tensor:
        has_label = logits.new_zeros(len(logits), len(self.classes) + 1).scatter(1, targets, 1.0)[:, :-1]
        return F.binary_cross_entropy_with_logits(logits, has_label)  # both (B, C)

    def guesses(self, train: Examples, examples: Examples) -> Guesses:
        counts = Counter(label for example in examples for label in example.label or ())
        commonest = [label for label, _ in counts.most_common(1)]
        return Guesses("the most frequent label", [[commonest for _ in examples]])

    def predictions(self, examples: Examples, features: Sequence[Any], logits: Logits) -> list[Any]:
        return [[self.classes[number] for number in np.flatnonzero(one > 0).tolist()] for one in logits]

    def probabilities(self, examples: Examples, features: Sequence[Any], logits: Logits) -> list[Any]:
        return [(1 / (1 + np.exp(-one[one > 0]))).tolist() for one in logits]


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

    metrics = {"entity_f1": metrics.entity_f1, "accuracy": metrics.word_accuracy}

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

    def network(self, encoder: Encoder, classes: Sequence[str], pooling: str = "cls") -> Network:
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

    def guesses(self, train: Examples, examples: Examples) -> Guesses:
        """With no `train`, every word gets the commonest tag of the examples themselves."""
        pairs = [pair for one in train for pair in zip(one.text.split(NEXT_WORD), one.label, strict=True)]
        tag_of = most_frequent_tagger(pairs or [(NEXT_WORD, tag) for one in examples for tag in one.label])
        tags = [list(map(tag_of, one.text.split(NEXT_WORD))) for one in examples]
        return Guesses("each word's most frequent tag", [tags])


def most_frequent_tagger(pairs: Sequence[tuple[str, str]]) -> Callable[[str], str]:
    """From a word to the tag that it has most often in these pairs. Any other word gets the commonest tag."""
    tag_of = {word: tag for (word, tag), _ in reversed(Counter(pairs).most_common())}
    ((commonest, _),) = Counter(tag for _, tag in pairs).most_common(1)
    return lambda word: tag_of.get(word, commonest)


def continuation(tag: str) -> str:
    """The tag of a word's later pieces. They begin no entity."""
    return {"B-": "I-", "b-": "i-"}.get(tag[:2], tag[:2]) + tag[2:]


def by_word(sentences: int, features: Sequence[Words], logits: Logits) -> list[list[np.ndarray]]:
    found: list[list[np.ndarray]] = [[] for _ in range(sentences)]
    for feature, own_logits in zip(features, logits, strict=True):
        found[feature.sentence] += list(own_logits[feature.firsts])
    return found


KINDS: dict[str, type[Kind]] = {"class": OwnClasses, "score": AnyRange, "labels": Labels, "tags": Tags}
