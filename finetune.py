"""Fine-tune a checkpoint on GLUE, SQuAD or your own task: python finetune.py --task mnli --ckpt day5.pt

The protocol is the paper's (appendix C.3 and Table 2): score the dev set often, stop when it no longer improves,
and report the best dev score over five seeds. Picking the best flatters it, so the last score is kept beside it.
The file has the flags, the three kinds of task, their metrics, the table of tasks, one seed's loop, and the five seeds.

Shapes: B sequences, T tokens, C classes. Nothing from extras/ is imported unless a flag asks for more than the paper.
"""

import math
import random
import re
import statistics
import string
from array import array
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from torch import Tensor, nn
from tqdm import tqdm

from model import Encoder, Network, Packing
from objectives import OBJECTIVES
from support import benchmarks, checkpoint, cli, feed, files, identity, results, scoreboard
from support.benchmarks import GlueTable, SquadFiles
from support.checkpoint import Checkpoint
from support.cli import Flags, Role, UserError, counted, note
from support.defaults import PAPERS_LR
from support.examples import Example, Splits, leave_out_unlabelled, repeats, sample, seen_in
from support.optimizer import Diverged, Optimizer
from support.results import ALL_ROWS
from support.runtime import PRECISION_HELP, PRECISIONS, Runtime, device_name, seed_of
from support.seed_state import resumable
from support.splits import Paths
from support.tokenizer import Tokenizer, check_known, pad

__all__ = ["Settings", "main"]


# The paper's Table 2. The rest of it is in the flags below.

SQUAD_DEFAULTS = {"epochs": 10.0, "batch_size": 16, "max_length": 384}
WARM_UP_SHARE = 0.06
WEIGHT_DECAY = 0.0
EVAL_SHARE = 0.01  # of all steps, from one dev score to the next
SQUAD_EVAL_SHARE = 0.005
MAX_GRADIENT_NORM = 1.0  # from the authors' code

# Ours.

MIN_LENGTH = 8
MIN_EVAL_STEPS = 20
LEARNT_SHARE = 0.1  # of the way from a trivial predictor's score to 100. Below that, early stopping waits
# For a model or a task that the paper does not have:
USUAL_STEPS = 2000  # at which the learning rate is the one that the checkpoint stores
LR_FACTORS = (0.5, 4.0)  # the least and the most by which the number of steps changes that rate
PATIENCE_SHARE = 0.25  # of all steps. Small dev sets are noisy, and a high rate has long dips
BATCH_TOKENS = 32 * 512  # about the most in a batch


# The flags.

GLUE_NAMES = ["mnli", "qnli", "qqp", "rte", "sst2", "mrpc", "cola", "stsb"]
TASK_CHOICES = [*GLUE_NAMES, "squad", "custom", "glue"]

LR_HELP = (
    "the peak learning rate. If you give several, the best on a slice of the training set is used "
    "(default: 3e-5 for the paper's models and tasks; otherwise it follows the model and the number of steps)"
)
LENGTH_HELP = (
    "the most tokens in a sequence (default: 128 for GLUE and 384 for SQuAD, "
    "or the length that the model was trained on, if that is less or the task is your own)"
)
PATIENCE_HELP = (
    "stop after this many dev scores in a row below the best "
    "(default: 5 for the paper's models and tasks; otherwise it stops after a quarter of all steps with no gain)"
)

paper = partial(cli.option, group="the paper's settings")
shorter = partial(cli.option, group="a shorter or another fine-tuning")
own = partial(cli.option, group="your own task and files", role=Role.INPUT, only_for="custom")
machine = partial(cli.option, group="the machine", role=Role.OTHER)
output = partial(cli.option, group="output", role=Role.OTHER)


@dataclass(frozen=True)
class Settings:
    """The defaults are the paper's for GLUE. `with_defaults` fits them to the task and the checkpoint."""

    task: tuple[str, ...] = paper(
        cli.REQUIRED, "one or more; glue means all eight", TASK_CHOICES, Role.INPUT, nargs="+"
    )
    ckpt: str = paper(
        cli.REQUIRED, "a path, a name such as day5.pt under runs/, or a Hugging Face model", cli.path, Role.INPUT
    )
    data: str | None = paper(None, "a GLUE root, or a task's folder or file (default: the Hub)", cli.path, Role.INPUT)
    seeds: tuple[int, ...] = paper((1, 2, 3, 4, 5), "one fine-tuning for each", cli.at_least(0), Role.OTHER, nargs="+")
    epochs: float = paper(20.0, "the most passes over the training set (default: 20; 10 for SQuAD)", cli.positive)
    lr: float = paper(PAPERS_LR, LR_HELP, cli.positive, nargs="+")
    batch_size: int = paper(32, "sequences per step (default: 32; 16 for SQuAD; fewer if long)", cli.count)
    max_length: int = paper(128, LENGTH_HELP, cli.at_least(MIN_LENGTH))
    dropout: float = paper(0.1, "the dropout probability (default: the checkpoint's, usually 0.1)", cli.probability)
    eval_every: int | None = paper(
        None, "steps between dev scores (default: 1% of all, 0.5% for SQuAD; at least 20)", cli.count
    )
    patience: int = paper(5, PATIENCE_HELP, cli.count)

    max_train: int | None = shorter(None, "train on a fixed random sample of this many examples", cli.count)
    max_eval: int | None = shorter(None, "score a fixed random sample of this many dev examples", cli.count)
    no_early_stop: bool = shorter(False, "train for all the epochs", bool)
    from_scratch: bool = shorter(False, "use the checkpoint's shape and tokenizer, but fresh weights", bool)
    pooling: str = shorter(
        "cls", "classify the first token or the tokens' mean (default: the model's own)", ["cls", "mean"]
    )
    freeze_embeddings: bool = shorter(False, "the token embeddings stay as pretrained", bool)
    eval_only: bool = shorter(False, "score a model that is already fine-tuned", bool)
    dev_from_train: bool = shorter(False, "score held-out training rows, so that tuning never sees dev", bool)

    kind: str | None = own(None, "what is predicted", ["class", "score", "labels", "tags"])
    text_column: tuple[str, ...] = own((), "the one or two columns of text, by name or number", nargs="+")
    label_column: tuple[str, ...] = own(
        (), "the column of labels, or a 0/1 column for each label", nargs="+", action="extend"
    )
    missing_label: tuple[str, ...] | None = own(
        None, "values that mean no label, such as NA", nargs="*", metavar="VALUE"
    )
    split_column: str | None = own(None, "the column that says train, dev or test; '' for none")
    group_column: str | None = own(None, "the column that names the sentence, if a row is one word")
    folds: int | None = own(None, "cross-validate in this many parts", cli.at_least(2), role=Role.RESULT)
    encoding: str | None = own(None, cli.ENCODING_HELP, cli.encoding, only_for=None)

    device: str = machine("auto", "cpu, mps, cuda or cuda:N", device_name)
    precision: str = machine("auto", PRECISION_HELP, list(PRECISIONS))

    out: str | None = output(None, "the results folder (default: beside the checkpoint)", cli.path)
    save_best: bool = output(False, "keep each seed's best model", bool)
    predict: bool = output(False, "for GLUE's leaderboard: write the test set's predictions", bool)
    predictions: str | None = output(None, "write the input with its predictions to this .csv or .jsonl", cli.path)


def with_defaults(typed: Flags, job: "Job") -> Settings:
    """The flags that the user typed, over all the defaults. A later line overrides an earlier one."""
    task = job.task.name
    source = job.source
    stored = source.defaults
    defaults: Flags = {"pooling": stored.pooling, "max_length": Settings.max_length}
    if not job.settings.from_scratch:
        defaults["dropout"] = stored.dropout
    if task == "squad":
        defaults |= SQUAD_DEFAULTS
    elif task == "custom" or job.settings.eval_only:
        defaults["max_length"] = stored.length
    defaults["max_length"] = min(defaults["max_length"], max(MIN_LENGTH, stored.length))
    if job.settings.eval_only and source.head.max_length:
        defaults["max_length"] = source.head.max_length
    if source.rehearsal:
        defaults |= rehearsal_defaults(typed, task)
    settings = replace(job.settings, **{name: value for name, value in defaults.items() if name not in typed})

    if settings.max_length > (limit := source.config.max_length):
        note(f"sequences are capped at the checkpoint's {limit} positions, not {settings.max_length}")
        settings = replace(settings, max_length=limit)
    if settings.eval_only:
        return replace(settings, seeds=(1,))
    if settings.max_length > stored.length and not settings.from_scratch:
        note(
            f"--max-length {settings.max_length} goes past the {stored.length} positions that the model was trained on"
        )
    return settings


def with_fitted_defaults(job: "Job") -> "Job":
    """Beyond the paper's models and tasks, three defaults follow the training sequences.

    A short run needs a higher learning rate to get anywhere: it goes with one over the root of the number of steps.
    """
    if job.settings.eval_only or (job.task.name != "custom" and job.source.defaults.is_papers):
        return job
    settings = job.settings
    train = job.features["train"]
    if "batch_size" not in job.typed:
        fitting = BATCH_TOKENS / statistics.fmean(len(feature.ids) for feature in train)
        settings = replace(settings, batch_size=max(1, min(settings.batch_size, int(fitting))))

    steps, eval_every = step_counts(replace(job, settings=settings))
    least, most = LR_FACTORS
    factor = min(most, max(least, math.sqrt(USUAL_STEPS / steps)))
    fitted: Flags = {
        "lr": float(f"{factor * job.source.defaults.lr:.2g}"),
        "patience": max(settings.patience, math.ceil(PATIENCE_SHARE * steps / eval_every)),
    }
    return replace(job, settings=replace(settings, **{name: fitted[name] for name in fitted.keys() - job.typed}))


def rehearsal_defaults(typed: Flags, task: str) -> Flags:
    """A checkpoint that was trained on the built-in sample gets a short fine-tuning."""
    if task == "custom" and typed.keys() & {"eval_only", "folds"}:  # every row is predicted
        return {}
    train, dev = (128, 64) if task == "squad" else (512, 256)
    short = {"seeds": (1,), "epochs": 2.0, "max_train": train, "max_eval": dev}
    if used := {name: value for name, value in short.items() if name not in typed}:
        note(f"this is a rehearsal checkpoint, so {task} runs with {cli.show_flags(used)}")
    return short


# Kinds of task. Each turns examples into `features`, and gives the `network`, the `loss` and the `predictions`.

Examples = Sequence[Example]  # each has a text, perhaps a second text, and a label
Logits = Sequence[np.ndarray]  # for each of their features


class Feature(NamedTuple):
    """One sequence, as the network reads it."""

    ids: Sequence[int]
    second: int  # the position at which the second segment starts
    target: Any
    is_cut: bool = False


class Kind(Protocol):
    head: str = "sequence"  # as checkpoints name it
    trivial: str = "the majority class"  # what `guesses` gives

    def features(self, examples: Examples, tokenizer: Tokenizer, length: int, for_training: bool) -> list[Any]: ...
    def network(self, encoder: Encoder, classes: Sequence[str], pooling: str) -> Network: ...
    def loss(self, logits: Tensor, targets: Tensor, mask: Tensor) -> Tensor: ...
    def predictions(self, examples: Examples, features: Sequence[Any], logits: Logits) -> list[Any]: ...
    def guesses(self, train: Examples, examples: Examples) -> list[list[Any]]: ...

    def probabilities(self, examples: Examples, features: Sequence[Any], logits: Logits) -> list[Any]:
        """Each prediction's probability, or None where there is no such thing."""
        return [None for _ in examples]


class Classes(Kind):
    """One class for a text, or for a pair of texts."""

    def features(self, examples: Examples, tokenizer: Tokenizer, length: int, for_training: bool) -> list[Any]:
        """A feature for each example. A pair that is too long loses tokens from the end of its longer text."""
        firsts = tokenizer.encode_starts((example.text for example in examples), length)
        seconds = tokenizer.encode_starts((example.text2 or "" for example in examples), length)
        room = length - tokenizer.pair_overhead
        features = []
        for example, first, second in zip(counted(examples, "encoding"), firsts, seconds, strict=True):
            whole = len(first) + (2 if example.text2 is None else len(second) + tokenizer.pair_overhead)
            if example.text2 is None:
                ids, second_start = tokenizer.join(first[: length - 2])
            else:
                half = (room + 1) // 2 if len(first) > len(second) else room // 2
                first = first[: max(room - len(second), half)]
                ids, second_start = tokenizer.join(first, second[: room - len(first)])
            features.append(Feature(array("i", ids), second_start, example.label, is_cut=whole > length))
        return features

    def network(self, encoder: Encoder, classes: Sequence[str], pooling: str) -> Network:
        return encoder.sequence_classifier(len(classes) or 1, pooling)  # a model.SequenceClassifier, for BERT

    def loss(self, logits: Tensor, targets: Tensor, mask: Tensor) -> Tensor:
        return F.cross_entropy(logits, targets)  # (B, C) and (B,)

    def predictions(self, examples: Examples, features: Sequence[Any], logits: Logits) -> list[Any]:
        return [int(one.argmax()) for one in logits]

    def probabilities(self, examples: Examples, features: Sequence[Any], logits: Logits) -> list[Any]:
        return [likeliest_share(one) for one in logits]

    def guesses(self, train: Examples, examples: Examples) -> list[list[Any]]:
        """Predictions that need no model, of which the best counts. F1 may want the second commonest class."""
        counts = Counter(example.label for example in examples if example.label is not None)
        return [[label for _ in examples] for label, _ in counts.most_common(2)]


def likeliest_share(logits: np.ndarray) -> float:
    """The largest value of the logits' softmax."""
    return float(1 / np.exp(logits - logits.max()).sum())


class Scores(Classes):
    """A number in place of the class, from one output."""

    trivial = "the mean"
    probabilities = Kind.probabilities  # it has none

    def loss(self, logits: Tensor, targets: Tensor, mask: Tensor) -> Tensor:
        return F.mse_loss(logits.squeeze(1), targets.float())

    def predictions(self, examples: Examples, features: Sequence[Any], logits: Logits) -> list[Any]:
        return [float(one[0]) for one in logits]

    def guesses(self, train: Examples, examples: Examples) -> list[list[Any]]:
        mean = statistics.fmean(example.label for example in examples if example.label is not None)
        return [[mean for _ in examples]]


# SQuAD. A feature is the question beside a window of its context, and each token gets a logit for starting the
# answer and one for ending it. These lengths are in tokens.

STRIDE = 128  # from the start of one window to the start of the next
MAX_QUESTION = 64
MAX_ANSWER = 30  # unless more than one answer in a hundred is longer


class Window(NamedTuple):
    ids: list[int]
    second: int  # the position of the context's first token
    target: tuple[int, int]  # the answer's first and last position, or (0, 0) unless it is wholly inside
    question: int  # an index into the examples
    offsets: np.ndarray  # (context tokens, 2): the characters at which each begins and ends


@dataclass
class Spans(Kind):
    max_answer: int = MAX_ANSWER

    head: str = "span"
    trivial: str = "the whole context"

    @classmethod
    def fitting(cls, examples: Examples, tokenizer: Tokenizer) -> "Spans":
        lengths = [len(ids) for ids in tokenizer.encode([text for one in examples for _, text in one.label or ()])]
        long = float(np.quantile(lengths or [0], 0.99))
        return cls(MAX_ANSWER if long <= MAX_ANSWER else math.ceil(1.25 * long))

    def features(self, examples: Examples, tokenizer: Tokenizer, length: int, for_training: bool) -> list[Window]:
        """At least one window for each question. In training, one of them holds the answer."""
        questions = tokenizer.encode_starts((" ".join(example.text.split()) for example in examples), MAX_QUESTION)
        texts = list(dict.fromkeys(example.text2 or "" for example in examples))
        contexts = dict(zip(texts, tokenizer.encode_with_offsets(texts), strict=True))
        space = length - tokenizer.pair_overhead
        windows = []
        too_long = []
        for number, (example, question) in enumerate(zip(counted(examples, "encoding"), questions, strict=True)):
            question = question[: min(MAX_QUESTION, space // 2)]
            context, offsets = contexts[example.text2 or ""]
            room = space - len(question)
            stride = min(STRIDE, (room + 1) // 2)
            starts = list(range(0, max(0, len(context) - room) + stride, stride))

            first = last = -1
            if for_training:
                first, last = answer_tokens(offsets, *example.label[0])
                spare = room - (last - first + 1)
                if first < 0 or spare < 0:
                    too_long.append(example.id)
                    continue
                if not any(start <= first and last < start + room for start in starts):
                    starts.append(first - spare // 2)  # one more, centred on the answer

            for start in starts:
                ids, second = tokenizer.join(question, context[start : start + room])
                is_inside = start <= first and last < start + room
                target = (second + first - start, second + last - start) if is_inside else (0, 0)
                windows.append(Window(ids, second, target, number, offsets[start : start + room]))
        if too_long:
            note(f"left out {len(too_long)} training question(s) whose answer fits no window, such as {too_long[0]}")
        return windows

    def network(self, encoder: Encoder, classes: Sequence[str], pooling: str) -> Network:
        return encoder.token_classifier(outputs=2)  # a model.TokenClassifier, for BERT

    def loss(self, logits: Tensor, targets: Tensor, mask: Tensor) -> Tensor:
        """A softmax over each sequence's tokens, for the start and for the end."""
        return F.cross_entropy(logits.masked_fill(~mask[..., None], -math.inf), targets)  # (B, T, 2) and (B, 2)

    def predictions(self, examples: Examples, features: Sequence[Window], logits: Logits) -> list[Any]:
        """For each question, the slice of its context with the highest start plus end logit over all its windows."""
        answers = ["" for _ in examples]
        best = np.full(len(examples), -np.inf)
        for window, window_logits in zip(features, logits, strict=True):
            if not len(window.offsets):
                continue
            begins, ends = window.offsets.T
            context_logits = window_logits[window.second : window.second + len(begins)]
            start, end = np.where(begins < ends, context_logits.T, -np.inf)  # a blank token is neither
            longest = min(self.max_answer, len(end))
            end = np.concatenate([end, np.full(longest - 1, -np.inf)])
            scores = start[:, None] + np.lib.stride_tricks.sliding_window_view(end, longest)  # (first, length - 1)
            first, further = divmod(int(scores.argmax()), longest)
            if scores[first, further] > best[window.question]:
                best[window.question] = scores[first, further]
                context = examples[window.question].text2 or ""
                answers[window.question] = context[begins[first] : ends[first + further]]
        return answers

    def guesses(self, train: Examples, examples: Examples) -> list[list[Any]]:
        return [[example.text2 for example in examples]]


def answer_tokens(offsets: np.ndarray, start: int, text: str) -> tuple[int, int]:
    """The first and last token that overlap the answer, or (-1, -1)."""
    begins, ends = offsets.T
    overlapping = np.flatnonzero((begins < ends) & (ends > start) & (begins < start + len(text)))
    return (int(overlapping[0]), int(overlapping[-1])) if len(overlapping) else (-1, -1)


# Metrics, each from predictions and labels to at most 1.

Answers = Sequence[tuple[int, str]]  # one question's right answers, each with the character at which it starts


class Metric(NamedTuple):
    name: str
    function: Callable[[Any, Any], float]  # of predictions and labels
    scale: float = 100  # to the points in which it is reported


def words(answer: str) -> list[str]:
    """SQuAD's official evaluator compares lower-case words, without ASCII punctuation or articles."""
    bare = answer.lower().translate(str.maketrans("", "", string.punctuation))
    return re.sub(r"\b(?:a|an|the)\b", " ", bare).split()


def exact_match(predictions: Sequence[str], labels: Sequence[Answers]) -> float:
    pairs = zip(predictions, labels, strict=True)
    return float(np.mean([any(words(ours) == words(text) for _, text in answers) for ours, answers in pairs]))


def word_f1(ours: list[str], theirs: list[str]) -> float:
    return 2 * (Counter(ours) & Counter(theirs)).total() / max(1, len(ours) + len(theirs))


def answer_f1(predictions: Sequence[str], labels: Sequence[Answers]) -> float:
    """Each prediction counts against the right answer that it fits best."""
    pairs = zip(predictions, labels, strict=True)
    return float(np.mean([max(word_f1(words(ours), words(text)) for _, text in answers) for ours, answers in pairs]))


def accuracy(predictions: ArrayLike, labels: ArrayLike) -> float:
    return float(np.equal(predictions, labels).mean())


def f1(predictions: ArrayLike, labels: ArrayLike, positive: int = 1) -> float:
    said = np.equal(predictions, positive)
    true = np.equal(labels, positive)
    return float(2 * (said & true).sum() / max(1, said.sum() + true.sum()))


def pearson(x: ArrayLike, y: ArrayLike) -> float:
    """0 if either side is constant."""
    return float(np.corrcoef(np.array([x, y]))[0, 1]) if np.ptp(x) > 0 and np.ptp(y) > 0 else 0.0


def matthews(predictions: ArrayLike, labels: ArrayLike) -> float:
    """For two classes, Matthews' coefficient is Pearson's."""
    return pearson(predictions, labels)


def spearman(predictions: ArrayLike, labels: ArrayLike) -> float:
    def ranks(values: ArrayLike) -> np.ndarray:
        _, group, ties = np.unique(values, return_inverse=True, return_counts=True)
        return (ties.cumsum() - (ties - 1) / 2)[group]  # ties share the mean of their ranks

    return pearson(ranks(predictions), ranks(labels))


ACCURACY = Metric("accuracy", accuracy)
F1 = Metric("f1", f1)
CORRELATIONS = [Metric("spearman", spearman), Metric("pearson", pearson)]
SQUAD_METRICS = [Metric("f1", answer_f1), Metric("exact_match", exact_match)]


# The tasks, in the order of the paper's Table 1. A column has a name in GLUE's files, and may have another on the Hub.


class TaskFiles(Protocol):
    def read(self, paths: Paths, classes: Sequence[str], encoding: str | None) -> Splits: ...


class DownstreamTask(NamedTuple):
    name: str
    title: str
    kind: Kind
    metrics: Sequence[Metric]  # the first is the task's score
    classes: Sequence[str]  # in the Hub's order
    files: TaskFiles

    @property
    def metric(self) -> Metric:
        return self.metrics[0]


# fmt: off
GLUE = [
    DownstreamTask("mnli", "MNLI", Classes(), [ACCURACY], ("entailment", "neutral", "contradiction"),
                   GlueTable(["sentence1", "premise"], ["sentence2", "hypothesis"], ["gold_label", "label"])),
    DownstreamTask("qnli", "QNLI", Classes(), [ACCURACY], ("entailment", "not_entailment"),
                   GlueTable(["question"], ["sentence"])),
    DownstreamTask("qqp", "QQP", Classes(), [F1, ACCURACY], ("not_duplicate", "duplicate"),
                   GlueTable(["question1"], ["question2"], ["is_duplicate", "label"], quoted=True)),
    DownstreamTask("rte", "RTE", Classes(), [ACCURACY], ("entailment", "not_entailment"),
                   GlueTable(["sentence1", "premise"], ["sentence2", "hypothesis"])),
    DownstreamTask("sst2", "SST-2", Classes(), [ACCURACY], ("negative", "positive"),
                   GlueTable(["sentence"])),
    DownstreamTask("mrpc", "MRPC", Classes(), [ACCURACY, F1], ("not_equivalent", "equivalent"),
                   GlueTable(["#1 String", "sentence1"], ["#2 String", "sentence2"], ["Quality", "label"])),
    DownstreamTask("cola", "CoLA", Classes(), [Metric("matthews", matthews)], ("unacceptable", "acceptable"),
                   GlueTable(["sentence"], header=["source", "label", "mark", "sentence"])),
    DownstreamTask("stsb", "STS-B", Scores(), CORRELATIONS, (),
                   GlueTable(["sentence1"], ["sentence2"], ["score", "label"])),
]
# fmt: on
SQUAD = DownstreamTask("squad", "SQuAD", Spans(), SQUAD_METRICS, (), SquadFiles())
TASKS = {task.name: task for task in [*GLUE, SQUAD]}


# From the flags to a job, which is a task with its settings and its examples.


@dataclass(frozen=True)
class Job:
    """Ready to run with any seed."""

    task: DownstreamTask
    settings: Settings
    source: Checkpoint
    examples: Splits
    paths: Paths
    left_out: Counter[str]  # training rows, by the reason
    features: dict[str, list[Any]] = field(default_factory=dict)  # by split, from `with_features`
    variant: Flags = field(default_factory=dict)  # what no flag sets, but changes the result
    typed: Flags = field(default_factory=dict)  # the user's flags
    rates: Sequence[float] = ()  # to choose among
    trained_on: Examples = ()  # with --eval-only, the training set that lies beside the scored ones

    @cached_property
    def seen(self) -> dict[str, set[str]]:
        """By scored split, the ids of the examples whose text is in training. GLUE is scored as it is published."""
        train = self.examples.get("train", self.trained_on)
        if self.task.name in GLUE_NAMES or self.settings.folds or not train:  # no fold trains on a text that it scores
            return {}
        return seen_in(train, {split: self.examples[split] for split in self.scored_splits})

    @property
    def scored_splits(self) -> list[str]:
        return [split for split in self.examples if split != "train"]

    @cached_property
    def trivial(self) -> dict[str, "Trivial"]:
        """The trivial predictor's score on each scored split that has labels."""
        labelled = [split for split in self.scored_splits if any(one.label is not None for one in self.examples[split])]
        return {split: trivial_on(self, split) for split in labelled}


def task_names(asked: Sequence[str]) -> list[str]:
    names = []
    for name in asked:
        names += GLUE_NAMES if name == "glue" else [name]
    return list(dict.fromkeys(names))


def read_jobs(typed: Flags, source: Checkpoint) -> list[Job]:
    """A job for each task. All are read before any is trained, so that a mistake shows first."""
    names = task_names(typed["task"])
    cli.refuse_stray(Settings, typed, "--task", names)
    rates = sorted(set(typed.get("lr", [Settings.lr])))
    asked = Settings(**typed | {"lr": rates[0]})
    jobs = []
    for name in names:
        if name == "custom":
            from extras import own_task

            job = own_task.read_job(asked, source)
        else:
            job = read_job(TASKS[name], asked, source, is_only=len(names) == 1)
        settings = with_defaults(typed, job)
        limits = {"train": settings.max_train, "dev": settings.max_eval, "dev_mismatched": settings.max_eval}
        capped = {split: sample(examples, limits.get(split)) for split, examples in job.examples.items()}
        job.left_out["beyond --max-train"] = len(job.examples.get("train", [])) - len(capped.get("train", []))
        jobs.append(replace(job, settings=settings, examples=capped, typed=typed, rates=rates))
    if typed.keys() & {"folds", "dev_from_train"}:
        from extras import resampling

        return resampling.resampled(jobs)
    return jobs


def read_job(task: DownstreamTask, settings: Settings, source: Checkpoint, is_only: bool) -> Job:
    found = benchmarks.find_splits(task.name, settings.data, GLUE_NAMES, is_only)
    paths = benchmarks.wanted_splits(task.name, settings.data, found, settings.eval_only, settings.predict)
    examples = task.files.read(paths, task.classes, settings.encoding)
    left_out = leave_out_unlabelled(examples, paths)
    if task is not SQUAD:
        return Job(task, settings, source, examples, paths, left_out)
    spans = Spans.fitting(examples.get("train", examples["dev"]), Tokenizer(source.tokenizer))
    if settings.eval_only and source.head.max_answer:
        spans = Spans(source.head.max_answer)
    variant = {} if spans.max_answer == MAX_ANSWER else {"longest answer": spans.max_answer}
    return Job(task._replace(kind=spans), settings, source, examples, paths, left_out, variant=variant)


def with_features(job: Job) -> Job:
    tokenizer = Tokenizer(job.source.tokenizer)
    length = job.settings.max_length
    features = {}
    for split, examples in job.examples.items():
        features[split] = job.task.kind.features(examples, tokenizer, length, for_training=split == "train")
        if not features[split]:
            raise UserError(f"no answer fits a sequence of {length} tokens: raise --max-length")
    return replace(job, features=features)


def print_account(job: Job) -> None:
    """What was read, and what of it is lost. Text that is mostly unknown to the tokenizer is refused."""
    tokenizer = Tokenizer(job.source.tokenizer)
    length = job.settings.max_length
    remedy = "see --max-length" if length < job.source.defaults.length else "the most that the model was trained on"
    for split, examples in sorted(job.examples.items(), key=lambda item: item[0] != "train"):
        features = job.features[split]
        unknown = sum(feature.ids.count(tokenizer.unk_id) for feature in features)
        tokens = sum(len(feature.ids) - 2 for feature in features)
        counts = {f"left out {reason}": count for reason, count in job.left_out.items() if split == "train"}
        counts["with no label"] = sum(example.label is None for example in examples)
        counts["with a text that is in training"] = len(job.seen.get(split, ()))
        counts["kept though they repeat another's text"] = repeats(examples)
        counts[f"cut at {length} tokens ({remedy})"] = sum(isinstance(one, Feature) and one.is_cut for one in features)
        counts["with text unknown to the tokenizer"] = sum(tokenizer.unk_id in feature.ids for feature in features)
        print(f"{job.task.name}, {split}: {len(examples):,} examples{cli.show_counts(counts)}")
        check_known(unknown, tokens, f"{job.task.name}'s {split} set", "choose a model that knows this script")


# From features to batches.


class FeatureBatch(NamedTuple):
    ids: Tensor  # (B, T), padded to the longest sequence
    segments: Tensor  # (B, T)
    packing: Packing  # in place of the mask
    targets: Tensor | None = None


def collate(features: Sequence[Feature | Window]) -> FeatureBatch:
    ids, mask = map(torch.from_numpy, pad([feature.ids for feature in features], pad_id=0))
    segments = torch.arange(ids.size(1)) >= torch.tensor([feature.second for feature in features])[:, None]
    return FeatureBatch(ids, segments.long(), Packing.of(mask))


def training_batch(features: Sequence[Feature | Window]) -> FeatureBatch:
    """The longest comes first. That leaves the loss as it is, and lets sequences of one length attend together."""
    features = sorted(features, key=lambda feature: -len(feature.ids))
    return collate(features)._replace(targets=torch.tensor([feature.target for feature in features]))


def shuffled_batches(features: Sequence[Any], size: int, seed: int) -> Iterator[list[Any]]:
    rng = random.Random(seed)
    while True:
        order = rng.sample(features, len(features))
        for start in range(0, len(order), size):
            yield order[start : start + size]


# One seed.


class Evaluation(NamedTuple):
    predictions: list[Any]  # for each example of a split
    probabilities: list[Any]
    scores: dict[str, float]  # by metric


class Outcome(NamedTuple):
    network: Network | None  # None after cross-validation, which trains several
    history: list[tuple[int, float]]  # each step that was scored, with its dev score
    splits: dict[str, Evaluation]


def build(job: Job) -> Network:
    """The checkpoint's encoder under a fresh head, or under its own head with --eval-only."""
    settings = job.settings
    encoder = checkpoint.encoder_of(job.source, fresh=settings.from_scratch, dropout=settings.dropout)
    encoder.tokens.requires_grad_(not settings.freeze_embeddings)
    network = job.task.kind.network(encoder, job.task.classes, settings.pooling)
    if settings.eval_only:
        from extras.predicting import fitted_weights

        checkpoint.load_weights(network, fitted_weights(job.source, job.task))
    elif not settings.from_scratch:
        checkpoint.load_pretrained_head(network, job.source.weights)  # such as BERT's pooler
    return network


def optimizer_for(network: nn.Module, runtime: Runtime) -> Optimizer:
    fused = runtime.device.type != "mps"
    adam = torch.optim.AdamW(network.parameters(), betas=(0.9, 0.999), eps=1e-8, weight_decay=WEIGHT_DECAY, fused=fused)
    return Optimizer(network, adam, runtime.precision)


def forward(network: nn.Module, batch: FeatureBatch, runtime: Runtime) -> Tensor:
    with runtime.autocast():
        return network(batch.ids, batch.packing, batch.segments).float()


def train_step(
    network: nn.Module, optimizer: Optimizer, kind: Kind, batch: FeatureBatch, lr: float, runtime: Runtime
) -> None:
    assert batch.targets is not None
    loss = kind.loss(forward(network, batch, runtime), batch.targets, batch.packing.mask)
    optimizer.backward(loss)
    optimizer.step(lr, clip=(optimizer.gradient_norm() / MAX_GRADIENT_NORM).clamp(min=1.0))  # as in train.py


@torch.no_grad()
def logits_of(network: nn.Module, job: Job, split: str, runtime: Runtime) -> Logits:
    network.eval()
    features = job.features[split]
    order = sorted(range(len(features)), key=lambda number: -len(features[number].ids))  # so that little is padding
    size = 2 * job.settings.batch_size
    logits: dict[int, np.ndarray] = {}
    for start in range(0, len(order), size):
        numbers = order[start : start + size]
        batch = feed.deliver(collate([features[number] for number in numbers]), runtime)
        logits.update(zip(numbers, forward(network, batch, runtime).cpu().numpy(), strict=True))
    network.train()
    if any(np.isnan(one).any() for one in logits.values()):
        raise Diverged("the model's outputs are not numbers: try a lower --lr or another --precision")
    return [logits[number] for number in range(len(features))]


def evaluate(network: nn.Module, job: Job, split: str, runtime: Runtime, with_probabilities: bool = True) -> Evaluation:
    """A class, a score or an answer for each example, and the task's metrics."""
    outputs = (job.examples[split], job.features[split], logits_of(network, job, split, runtime))
    predictions = job.task.kind.predictions(*outputs)
    probabilities = job.task.kind.probabilities(*outputs) if with_probabilities else []
    return Evaluation(predictions, probabilities, score(job, split, predictions))


def score(job: Job, split: str, predictions: Sequence[Any]) -> dict[str, float]:
    """The task's metrics over the labelled examples whose text is new; and over all of them, if that is others."""
    seen = job.seen.get(split, ())
    pairs = [(ours, one) for ours, one in zip(predictions, job.examples[split], strict=True) if one.label is not None]
    subsets = {"": [(ours, one) for ours, one in pairs if one.id not in seen], ALL_ROWS: pairs if seen else []}
    scores = {}
    for ending, subset in subsets.items():
        for name, function, scale in job.task.metrics if subset else ():
            scores[name + ending] = scale * function([ours for ours, _ in subset], [one.label for _, one in subset])
    return scores


def main_score(job: Job, scores: dict[str, float]) -> float:
    """Over the texts that training has not seen. If there are none, all rows have to pick the best weights."""
    name = job.task.metric.name
    return scores[name if name in scores else name + ALL_ROWS]


class Trivial(NamedTuple):
    """A predictor that needs no model, on one split."""

    name: str
    score: float
    rows: int  # that have a label
    margin: float  # about two standard errors, so a lead within it may be the luck of the examples

    @property
    def learnt(self) -> float:
        """From this score on, a model has begun to learn."""
        return self.score + max(self.margin, LEARNT_SHARE * (100 - self.score))


def trivial_on(job: Job, split: str) -> Trivial:
    examples = job.examples[split]
    seen = job.seen.get(split, ())
    if any(one.label is not None and one.id not in seen for one in examples):
        examples = [one._replace(label=None) if one.id in seen else one for one in examples]
    if job.settings.folds:
        from extras.resampling import guesses_by_fold

        guesses = guesses_by_fold(job)
    else:
        guesses = job.task.kind.guesses(job.examples.get("train", []), examples)
    best = max(main_score(job, score(job, split, predictions)) for predictions in guesses)
    spread = 100 if job.task.metric.name in ("matthews", "spearman") else math.sqrt(best * (100 - best))
    rows = sum(example.label is not None for example in examples)
    return Trivial(job.task.kind.trivial, best, rows, margin=2 * spread / math.sqrt(rows))


def step_counts(job: Job) -> tuple[int, int]:
    """The steps of the whole fine-tuning, and the steps from one dev score to the next."""
    settings = job.settings
    steps = math.ceil(settings.epochs * math.ceil(len(job.features["train"]) / settings.batch_size))
    eval_share = SQUAD_EVAL_SHARE if job.task.name == "squad" else EVAL_SHARE
    return steps, settings.eval_every or max(MIN_EVAL_STEPS, round(eval_share * steps))


def finetune(network: nn.Module, job: Job, seed: int, folder: Path, runtime: Runtime) -> list[tuple[int, float]]:
    """Train, and leave the best weights in `network`. Returns each step that was scored, with its dev score."""
    settings = job.settings
    task = job.task
    steps, eval_every = step_counts(job)
    warm_up = math.ceil(WARM_UP_SHARE * steps)
    learnt = job.trivial["dev"].learnt
    optimizer = optimizer_for(network, runtime)
    order = shuffled_batches(job.features["train"], settings.batch_size, seed_of(seed, "order"))

    title = f"{task.name}, seed {seed}"
    with (
        resumable(folder, title, network, optimizer, steps) as state,  # as it was left, if it was interrupted
        feed.ahead(map(training_batch, islice(order, state.step, None)), runtime) as batches,
        tqdm(state.steps_left(batches), title, steps, initial=state.step, leave=False, disable=None) as bar,
    ):
        for step, batch in bar:
            rising = step / warm_up
            falling = (steps - step + 1) / (steps - warm_up + 1)
            train_step(network, optimizer, task.kind, batch, settings.lr * min(rising, falling), runtime)
            if step % eval_every and step < steps:
                continue

            optimizer.check()
            dev = main_score(job, evaluate(network, job, "dev", runtime, with_probabilities=False).scores)
            state.history.append((step, dev))
            if state.best is None or dev >= state.best:  # a tie resets the patience, as in the authors' code
                state.best = dev
                state.best_weights = {name: weight.clone() for name, weight in network.state_dict().items()}
                state.stale = 0
            elif step > warm_up and state.best >= learnt:  # ours: many tasks start with a long flat stretch
                state.stale += 1
            bar.set_postfix_str(f"dev {dev:.2f}, best {state.best:.2f}")
            if bar.disable:
                print(f"{title}, step {step:,} of {steps:,}: dev {dev:.2f}, best {state.best:.2f}")
            if state.stale >= settings.patience and step < steps and not settings.no_early_stop:
                reason = f"its last {state.stale} dev scores were below its best, {state.best:.2f}"
                tqdm.write(f"{title}: stopped early at step {step:,} of {steps:,}, as {reason}")
                break
    network.load_state_dict(state.best_weights)
    return state.history


def run_seed(job: Job, seed: int, folder: Path, runtime: Runtime) -> Outcome:
    if job.settings.folds:
        from extras.resampling import cross_validate

        return cross_validate(job, seed, folder, runtime)
    torch.manual_seed(seed_of(seed, "fine-tuning"))
    network = build(job).to(runtime.device)
    history = [] if job.settings.eval_only else finetune(network, job, seed, folder, runtime)
    return Outcome(network, history, {split: evaluate(network, job, split, runtime) for split in job.scored_splits})


# Five seeds and their mean.

MODEL_FLAGS = ("from_scratch", "eval_only", "pooling")  # results.json lists these with the model


def record_of(job: Job, runtime: Runtime) -> files.Record:
    """The job's job.json. Stored seeds serve only if `results.differences` finds none."""
    flags = asdict(job.settings)
    settings = {name: flags[name] for name in cli.named(Settings, Role.RESULT) if name not in MODEL_FLAGS}
    train = job.examples.get("train", [])
    seen = {split: sorted(ids) for split, ids in job.seen.items()}
    return {
        "task": job.task.name,
        "metric": job.task.metric.name,
        "train_rows": len(train),
        "dev_rows": sum(example.label is not None for example in job.examples["dev"]) - len(seen.get("dev", ())),
        "seen_rows": {split: len(ids) for split, ids in seen.items()},
        "checkpoint": job.settings.ckpt,
        "model": {"hash": job.source.hash} | {name: flags[name] for name in MODEL_FLAGS},
        "settings": settings | {"precision": runtime.precision} | job.variant,
        "data": files.digest(job.task.classes, train, job.examples["dev"], *seen.get("dev", ())),
        "splits": {split: files.digest(job.examples[split], *seen.get(split, ())) for split in job.scored_splits},
        "code": identity.code_of("fine-tuning"),
        "typed": {name: job.typed[name] for name in [*settings, "pooling", "eval_only"] if name in job.typed},
        "metrics": [metric.name for metric in job.task.metrics],
        "trivial": {split: trivial._asdict() for split, trivial in job.trivial.items()},
    } | ({"kind": job.settings.kind} if job.settings.kind else {})


def run_job(job: Job, out: Path, runtime: Runtime) -> Path:
    """Run each seed that has no stored result, and print the mean. Returns the job's folder."""
    settings = job.settings
    record = record_of(job, runtime)
    training = [] if settings.eval_only else ["lr", "epochs", "batch_size", "dropout", "patience"]
    chosen = {name: getattr(settings, name) for name in [*training, "max_length", "pooling"]}
    print(f"{job.task.name}: {cli.show_flags(chosen)} --precision {runtime.precision}")
    job_folder = results.open_job(out, record, settings.seeds)
    for seed in dict.fromkeys(settings.seeds):
        folder = job_folder / f"seed{seed}"
        with results.working_on(folder):
            lacks_its_model = settings.save_best and not (folder / "best.pt").exists()
            if results.is_finished(folder, record) and not lacks_its_model:
                print(f"{job.task.name}, seed {seed}: finished before")
            else:
                if reason := results.reuse_training(folder, record, best_is_as_trained=settings.kind != "score"):
                    print(f"{job.task.name}, seed {seed}: {reason}")
                outcome = run_seed(job, seed, folder, runtime)
                write_predictions(job, outcome, folder)
                scores = {split: found.scores for split, found in outcome.splits.items()}
                results.write_result(folder, record, seed, scores, outcome.history, runtime.hardware())
        results.merge(out, GLUE_NAMES)

    best = [seed["best"] for seed in results.finished_seeds(job_folder) if seed["best"] is not None]
    if len(best) > 1:  # as in the paper's Table 1
        mean = f"{statistics.fmean(best):.2f}, with a standard deviation of {statistics.stdev(best):.2f}"
        print(f"{job.task.name}: the mean of {len(best)} seeds' best dev scores is {mean}")
    return job_folder


def write_predictions(job: Job, outcome: Outcome, folder: Path) -> None:
    task = job.task
    for split, found in outcome.splits.items():
        path = folder / f"{split}.jsonl"
        examples, seen = job.examples[split], job.seen.get(split, ())
        if task.name == "squad":
            benchmarks.write_answers(path, examples, found.predictions, task.metric.function, seen)
        else:
            benchmarks.write_labels(path, examples, task.classes, found.predictions, found.probabilities, seen)
    if job.settings.save_best or job.settings.predict:
        from extras import predicting

        predicting.write_seed(job, outcome, folder)


# The command.


def main(argv: Sequence[str] | None = None) -> None:
    typed = cli.parse(Settings, __doc__, argv)
    asked = Settings(**typed)
    if asked.eval_only and asked.from_scratch:
        raise UserError("--eval-only scores trained weights, so it cannot go with --from-scratch")
    runtime = Runtime(asked.device, asked.precision)
    if runtime.ranks > 1:
        raise UserError("fine-tuning uses one device: run it with python, one process for each task or seed")
    source = checkpoint.load(asked.ckpt)
    runtime.tune(source.config)
    if source.pretraining and source.head.kind not in OBJECTIVES:
        from extras import systems

        systems.note_what_is_fine_tuned(source.settings["objective"])
    jobs = read_jobs(typed, source)
    if asked.eval_only or asked.save_best or asked.predictions:
        from extras import predicting

        predicting.check(jobs)
    out = results.choose_folder(asked.out, asked.ckpt, source.path, asked.from_scratch)

    job_folders = []
    for job in jobs:
        job = with_fitted_defaults(with_features(job))
        print_account(job)
        if len(job.rates) > 1 and not asked.eval_only:
            from extras.rate_search import with_best_rate

            job = with_best_rate(job, out, runtime)
        job_folders.append(run_job(job, out, runtime))
        is_own = job.task.name == "custom" or (job.task.name == "squad" and "test" in job.examples)
        if asked.predictions or (is_own and not asked.dev_from_train):
            from extras import predicting

            predicting.finish(job, job_folders[-1])
    scoreboard.show(out, job_folders, GLUE_NAMES)


if __name__ == "__main__":
    cli.run(main, memory_advice="lower --batch-size or --max-length", module="finetune")
