"""Fine-tune a checkpoint on GLUE or SQuAD: python finetune.py --task mnli --ckpt day5.pt

The protocol is the paper's (appendix C.3 and Table 2). That command trains on batches of 32 for at most 20 epochs. Its
learning rate rises to 3e-5 over 6% of the steps, and then falls to 0. It scores the dev set after each 1% of the steps,
and after warm-up it stops once five scores in a row are below the best. The result is the mean of five seeds' best
dev scores. The checkpoint of a rehearsal, which train.py runs when it has no corpus, gets only a short trial.

The file has the flags, the nine tasks and their files, and the loop; then the batches, the heads and the metrics.
Shapes: B sequences, T tokens, C classes. `main` hands whatever is beyond the paper to extras/.
"""

from __future__ import annotations

import csv
import json
import math
import random
import re
import statistics
import string
import sys
from abc import ABC, abstractmethod
from array import array
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, TypeVar

import support.threads  # noqa: F401

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from torch import Tensor, nn

from model import Encoder, Network, Packing
from support import benchmarks, checkpoint, cli, feed, results, scoreboard, trivial
from support.checkpoint import Checkpoint
from support.cli import BeyondThePaper, Flags, Role, UserError, counted, note
from support.examples import Example, Splits, sample, tidy
from support.files import Record
from support.optimizer import Diverged, Optimizer
from support.runtime import PRECISION_HELP, PRECISIONS, Runtime, device_name, seed_of
from support.seed_state import resumable
from support.tokenizer import Tokenizer, pad

__all__ = ["Settings", "main"]


# The paper's Table 2. The rest of it is in the flags below.

ADAM_BETAS = (0.9, 0.999)
ADAM_EPSILON = 1e-8
WEIGHT_DECAY = 0.0
WARM_UP_SHARE = 0.06  # of all steps
EVAL_SHARE = 0.01  # of all steps, from one dev score to the next. So a patience of 5 is the paper's 5% of the steps
SQUAD_EVAL_SHARE = 0.005  # and here its 2.5%
MIN_EVAL_STEPS = 20  # ours: on a small task, 1% of the steps is a handful
MAX_GRADIENT_NORM = 1.0  # from the authors' code
SQUAD_DEFAULTS = {"epochs": 10.0, "batch_size": 16, "max_length": 384}


# The flags and their defaults.

GLUE = ["mnli", "qnli", "qqp", "rte", "sst2", "mrpc", "cola", "stsb"]
MIN_LENGTH = 8

paper = partial(cli.option, group="the paper's settings")
shorter = partial(cli.option, group="a shorter or another fine-tuning")
machine = partial(cli.option, group="the machine", role=Role.OTHER)
output = partial(cli.option, group="output", role=Role.OTHER)


@dataclass(frozen=True)
class Settings:
    """The defaults are the paper's for GLUE."""

    task: tuple[str, ...] = paper(cli.REQUIRED, "one or more", [*GLUE, "squad", "glue"], Role.INPUT, nargs="+")
    ckpt: str = paper(cli.REQUIRED, "a path, or a name that one run under runs/ has", cli.path, Role.INPUT)
    data: str | None = paper(None, "a GLUE root, or a task's folder or file (default: the Hub)", cli.path, Role.INPUT)
    seeds: tuple[int, ...] = paper((1, 2, 3, 4, 5), "one fine-tuning for each", cli.at_least(0), Role.OTHER, nargs="+")
    epochs: float = paper(20.0, "the most passes over the training set (default: 20; 10 for SQuAD)", cli.positive)
    lr: float = paper(3e-5, "the peak learning rate", cli.positive)
    batch_size: int = paper(32, "sequences per step (default: 32; 16 for SQuAD)", cli.count)
    max_length: int = paper(128, "tokens a sequence (default: 128; 384 for SQuAD)", cli.at_least(MIN_LENGTH))
    dropout: float = paper(0.1, "the dropout probability", cli.probability)
    eval_every: int | None = paper(None, "steps between dev scores (default: 1% of all, 0.5% for SQuAD)", cli.count)
    patience: int = paper(5, "stop after this many dev scores in a row below the best", cli.count)

    max_train: int | None = shorter(None, "train on a fixed random sample of this many examples", cli.count)
    max_eval: int | None = shorter(None, "score a fixed random sample of this many dev examples", cli.count)
    no_early_stop: bool = shorter(False, "train for all the epochs", bool)
    from_scratch: bool = shorter(False, "use the checkpoint's shape and tokenizer, but fresh weights", bool)

    device: str = machine("auto", "cpu, mps, cuda or cuda:N", device_name)
    precision: str = machine("auto", PRECISION_HELP, list(PRECISIONS))

    out: str | None = output(None, "the results folder (default: beside the checkpoint)", cli.path)
    allow_edits: bool = output(False, "keep the seeds that are there, although you have edited the code since", bool)


def with_defaults(flags: Flags, task: str, ckpt: Checkpoint) -> Flags:
    """The command line's flags, over the defaults that depend on the task and the checkpoint."""
    defaults: Flags = {"max_length": Settings.max_length} | (SQUAD_DEFAULTS if task == "squad" else {})
    trained = max(MIN_LENGTH, ckpt.defaults.length)  # the positions that pretraining reached: 512 in the paper
    defaults["max_length"] = min(defaults["max_length"], trained)
    if ckpt.rehearsal:  # it was trained on the built-in sample, only to see that everything works
        train, dev = (128, 64) if task == "squad" else (512, 256)
        defaults |= {"seeds": (1,), "epochs": 2.0, "max_train": train, "max_eval": dev}
    merged = defaults | flags
    return merged | {"max_length": min(merged["max_length"], ckpt.config.max_length)}


# The nine tasks, in the order of the paper's Table 1, and their files as they are published.


class Task(NamedTuple):
    name: str
    title: str  # its folder in GLUE's download
    metrics: Sequence[str]  # the first is the task's score
    columns: Sequence[str] = ()  # of its TSV files: one or two texts, and the label
    classes: Sequence[str] = ()  # a file has a class's name, or its number here


PAIR = ("sentence1", "sentence2")
TABLE_1 = [
    Task("mnli", "MNLI", ["accuracy"], [*PAIR, "gold_label"], ("entailment", "neutral", "contradiction")),
    Task("qnli", "QNLI", ["accuracy"], ["question", "sentence", "label"], ("entailment", "not_entailment")),
    Task("qqp", "QQP", ["f1", "accuracy"], ["question1", "question2", "is_duplicate"], ("not_duplicate", "duplicate")),
    Task("rte", "RTE", ["accuracy"], [*PAIR, "label"], ("entailment", "not_entailment")),
    Task("sst2", "SST-2", ["accuracy"], ["sentence", "label"], ("negative", "positive")),
    Task("mrpc", "MRPC", ["accuracy", "f1"], ["#1 String", "#2 String", "Quality"], ("not_equivalent", "equivalent")),
    Task("cola", "CoLA", ["matthews"], ["sentence", "label"], ("unacceptable", "acceptable")),
    Task("stsb", "STS-B", ["spearman", "pearson"], [*PAIR, "score"]),
    Task("squad", "SQuAD", ["f1", "exact_match"]),
]
TASKS = {task.name: task for task in TABLE_1}
COLA_HEADER = ["source", "label", "mark", "sentence"]  # which its files leave out


def read_task(task: Task, data: str | None) -> Splits:
    """train and dev, and MNLI's dev_mismatched: from GLUE's TSV, SQuAD's JSON, or the Hub's Parquet."""
    read = read_squad if task.name == "squad" else read_glue
    paths = benchmarks.published_files(task.name, task.title, data)
    try:
        splits = {split: read(task, path) for split, path in paths.items()}
        benchmarks.check_published(task.name, splits)
    except (AttributeError, LookupError, OSError, TypeError, ValueError, csv.Error, UserError) as error:
        raise BeyondThePaper(f"the files of {task.name} are not as they were published ({error!r})") from None
    return splits


def read_glue(task: Task, path: Path) -> list[Example]:
    if path.suffix == ".parquet":
        rows = benchmarks.hub_rows(path, task.name, task.columns, task.classes)
    else:
        with path.open(encoding="utf-8-sig") as file:
            quote = '"' if task.name == "qqp" else None  # in the other tasks a quote is text
            lines = csv.reader(file, delimiter="\t", quotechar=quote, strict=True)
            header = COLA_HEADER if task.name == "cola" else next(lines, [])
            records = (dict(zip(header, cells, strict=True)) for cells in lines)
            rows = [[record[column] for column in task.columns] for record in records]

    numbers = {name: number for number, title in enumerate(task.classes) for name in (title, str(number))}
    examples = []
    for number, (*texts, label) in enumerate(counted(rows, f"reading {path.name}")):
        first, *second = (tidy(text, path.name) for text in texts)
        target = numbers[str(label)] if task.classes else float(label)
        examples.append(Example(str(number), first, second[0] if second else None, target))
    return examples


def read_squad(task: Task, path: Path) -> list[Example]:
    """A label lists the right answers, each with the character at which it starts."""
    if path.suffix == ".parquet":
        rows = benchmarks.hub_rows(path, task.name, ["id", "question", "context", "answers"])
        return [
            Example(id, tidy(question, path.name, compose=False), context, benchmarks.hub_answers(answers))
            for id, question, context, answers in rows
        ]
    examples = []
    for article in json.loads(path.read_bytes())["data"]:
        for paragraph in article["paragraphs"]:
            for one in paragraph["qas"]:
                answers = [(answer["answer_start"], answer["text"]) for answer in one["answers"]]
                question = tidy(one["question"], path.name, compose=False)
                examples.append(Example(one["id"], question, paragraph["context"], answers))
    return examples


@dataclass(frozen=True)
class Job:
    """A task that is ready to run with any seed."""

    task: Task
    kind: Kind  # classes, scores or spans
    settings: Settings
    flags: Flags  # those of the settings that the command line gave
    ckpt: Checkpoint
    examples: Splits
    features: dict[str, list[Any]]  # the examples as the network reads them, from `with_features`


AnyJob = TypeVar("AnyJob", bound=Job)


def read_job(task: Task, flags: Flags, ckpt: Checkpoint) -> Job:
    settings = Settings(**with_defaults(flags, task.name, ckpt))
    examples = read_task(task, settings.data)
    return Job(task, kind_of(task, examples, ckpt), settings, flags, ckpt, capped(examples, settings), features={})


def kind_of(task: Task, examples: Splits, ckpt: Checkpoint) -> Kind:
    if task.name == "squad":
        return Spans.fitting(examples.get("train", examples["dev"]), Tokenizer(ckpt.tokenizer))
    return Classes() if task.classes else Scores()


def capped(examples: Splits, settings: Settings) -> Splits:
    limits = {"train": settings.max_train, "dev": settings.max_eval, "dev_mismatched": settings.max_eval}
    return {split: sample(examples[split], limits.get(split)) for split in examples}


# One seed.

History = list[tuple[int, float]]  # each step that was scored, with its dev score
SplitScores = dict[str, dict[str, float]]  # by split, and then by metric


def train_step(network: nn.Module, optimizer: Optimizer, kind: Kind, batch: Batch, lr: float, runtime: Runtime) -> None:
    assert batch.targets is not None
    with runtime.autocast():  # to bf16 or fp16, where that is faster
        logits = network(batch.ids, batch.packing, batch.segments)
    loss = kind.loss(logits.float(), batch.targets, batch.packing.mask)  # cross-entropy, but squared error for STS-B
    optimizer.backward(loss)
    clip = (optimizer.gradient_norm() / MAX_GRADIENT_NORM).clamp(min=1.0)  # what clip_grad_norm_ would divide by
    optimizer.step(lr, clip)  # divides the gradients, steps and clears them; a step that is not finite is skipped


def adamw(network: nn.Module, runtime: Runtime) -> Optimizer:
    options: Record = {"betas": ADAM_BETAS, "eps": ADAM_EPSILON, "weight_decay": WEIGHT_DECAY}
    adam = torch.optim.AdamW(network.parameters(), fused=runtime.device.type != "mps", **options)
    return Optimizer(network, adam, runtime.precision)


def step_counts(job: Job) -> tuple[int, int]:
    """The steps of the whole fine-tuning, and the steps from one dev score to the next."""
    settings = job.settings
    steps = math.ceil(settings.epochs * math.ceil(len(job.features["train"]) / settings.batch_size))
    eval_share = SQUAD_EVAL_SHARE if job.task.name == "squad" else EVAL_SHARE
    return steps, settings.eval_every or max(MIN_EVAL_STEPS, round(eval_share * steps))


def loop(
    network: nn.Module,
    job: Job,
    seed: int,
    dev_score: Callable[[], float],
    folder: Path,
    runtime: Runtime,
    stops_above: float = -math.inf,
) -> History:
    """Train, and leave the best weights in `network`.

    extras/ may let early stopping wait until the best score reaches `stops_above`. The paper has no such threshold.
    """
    settings = job.settings
    steps, eval_every = step_counts(job)
    warm_up = math.ceil(WARM_UP_SHARE * steps)
    optimizer = adamw(network, runtime)
    order = shuffled_batches(job.features["train"], settings.batch_size, seed_of(seed, "order"))

    with (
        resumable(folder, f"{job.task.name}, seed {seed}", network, optimizer, steps) as state,  # as it was left
        feed.ahead(map(training_batch, islice(order, state.step, None)), runtime) as batches,  # built in a worker
    ):
        for step, batch in state.steps_left(batches):  # from 1 to `steps`
            rising = step / warm_up
            falling = (steps - step + 1) / (steps - warm_up + 1)
            train_step(network, optimizer, job.kind, batch, settings.lr * min(rising, falling), runtime)
            if step % eval_every and step < steps:
                continue

            optimizer.check()  # ends a fine-tuning whose gradients stay non-finite
            score = dev_score()
            state.history.append((step, score))
            if state.best is None or score >= state.best:  # a tie resets the patience, as in the authors' code
                state.best = score
                state.best_weights = {name: weight.clone() for name, weight in network.state_dict().items()}
                state.stale = 0
            elif step > warm_up and state.best >= stops_above:  # ours: scores during warm-up do not count
                state.stale += 1
            state.show_score()
            if state.stale >= settings.patience and step < steps and not settings.no_early_stop:
                state.show_early_stop()
                break
    network.load_state_dict(state.best_weights)
    return state.history


def run_seed(job: Job, seed: int, folder: Path, runtime: Runtime) -> tuple[History, SplitScores]:
    """Put a fresh head on the pretrained encoder, train both, and score the best weights."""
    torch.manual_seed(seed_of(seed, "fine-tuning"))
    encoder = checkpoint.encoder_of(job.ckpt, fresh=job.settings.from_scratch, dropout=job.settings.dropout)
    network = job.kind.network(encoder, job.task.classes).to(runtime.device)

    def dev_score() -> float:
        predictions, _ = predict(network, job, "dev", runtime)
        return scores_of(job, job.examples["dev"], predictions)[job.task.metrics[0]]

    history = loop(network, job, seed, dev_score, folder, runtime)
    scores = {}
    for split in scored_splits(job):
        predictions, logits = predict(network, job, split, runtime)
        write_predictions(job, split, predictions, logits, folder)
        scores[split] = scores_of(job, job.examples[split], predictions)
    return history, scores


@torch.no_grad()
def predict(network: nn.Module, job: Job, split: str, runtime: Runtime) -> tuple[list[Any], Logits]:
    """A class, a score or an answer for each example; and the logits of each feature."""
    network.eval()
    features = job.features[split]
    order = sorted(range(len(features)), key=lambda number: -len(features[number].ids))  # so that little is padding
    size = 2 * job.settings.batch_size
    found: dict[int, np.ndarray] = {}
    for start in range(0, len(order), size):
        numbers = order[start : start + size]
        batch = feed.deliver(collate([features[number] for number in numbers]), runtime)
        with runtime.autocast():
            outputs = network(batch.ids, batch.packing, batch.segments)
        found.update(zip(numbers, outputs.float().cpu().numpy(), strict=True))
    network.train()
    logits = [found[number] for number in range(len(features))]
    if any(np.isnan(one).any() for one in logits):
        raise Diverged("the model's outputs are not numbers: try a lower --lr or another --precision")
    return job.kind.predictions(job.examples[split], features, logits), logits


def scores_of(job: Job, examples: Examples, predictions: Sequence[Any]) -> dict[str, float]:
    labels = [example.label for example in examples]
    return {metric: job.kind.score(metric, predictions, labels) for metric in job.task.metrics}


# Five seeds and their mean.


def run_seeds(
    job: Job,
    record: Record,
    run: Callable[[int, Path], tuple[History, SplitScores]],
    out: Path,
    runtime: Runtime,
    further_files: Sequence[str] = (),
) -> Path:
    """`run` each seed that has not stored its files. Returns the job's folder, which is named by its `record`."""
    job_folder = results.open_job(out, record, job.settings.seeds, job.settings.allow_edits)
    best = []
    for seed in dict.fromkeys(job.settings.seeds):
        with results.working_on(job_folder, seed) as folder:
            if results.needs_running(folder, record, further_files):
                history, scores = run(seed, folder)
                results.write_result(folder, record, seed, scores, history, runtime.hardware())
        results.merge(out, GLUE)
        best.append(results.best_of(folder))
    if len(best) > 1 and None not in best:  # as in the paper's Table 1
        mean = f"{statistics.fmean(best):.2f}, with a standard deviation of {statistics.stdev(best):.2f}"
        print(f"{job.task.name}: the mean of {len(best)} seeds' best dev scores is {mean}")
    return job_folder


def run_job(job: Job, out: Path, runtime: Runtime) -> Path:
    scoreboard.note_defaults(job.task.name, vars(job.settings), job.flags, job.ckpt)
    job = with_features(job)
    scoreboard.show_examples(job.task.name, job.examples, job.features, job.ckpt, job.settings.max_length)
    record = record_of(job, runtime, has_papers_stop=True)
    for split in scored_splits(job):  # what a predictor with no model scores
        examples = job.examples[split]
        record["trivial"][split] = trivial.best(examples, partial(scores_of, job, examples), job.task.metrics[0])
    scoreboard.show_settings(record)
    return run_seeds(job, record, partial(run_seed, job, runtime=runtime), out, runtime)


def record_of(job: Job, runtime: Runtime, has_papers_stop: bool) -> Record:
    """All that decides a job's scores. A stored seed serves only a job with the same."""
    record = results.record_of(job.task, job.settings, job.flags, job.ckpt.hash, job.examples)
    record["settings"]["precision"] = runtime.precision
    record["settings"]["paper's stopping rule"] = has_papers_stop and not job.settings.no_early_stop
    if isinstance(job.kind, Spans) and job.kind.max_answer != MAX_ANSWER:
        record["settings"]["longest answer"] = job.kind.max_answer
    return record


def scored_splits(job: Job) -> list[str]:
    return [split for split in job.examples if split != "train"]


def write_predictions(job: Job, split: str, predictions: Sequence[Any], logits: Logits, folder: Path) -> None:
    path = folder / f"{split}.jsonl"
    if job.task.name == "squad":
        benchmarks.write_answers(path, job.examples[split], predictions, answer_f1)
    else:
        probabilities = job.kind.probabilities(job.examples[split], job.features[split], logits)
        benchmarks.write_labels(path, job.examples[split], job.task.classes, predictions, probabilities)


# From examples to batches.

Examples = Sequence[Example]  # each has a text, perhaps a second text, and a label
Logits = Sequence[np.ndarray]  # for each of their features


class Feature(NamedTuple):
    """One sequence, as the network reads it."""

    ids: Sequence[int]
    second: int  # the position at which the second segment starts
    target: Any
    is_cut: bool = False


class Batch(NamedTuple):
    ids: Tensor  # (B, T), padded to the longest sequence
    segments: Tensor  # (B, T)
    packing: Packing  # in place of the mask: the encoder skips the padding
    targets: Tensor | None = None


def with_features(job: AnyJob) -> AnyJob:
    tokenizer = Tokenizer(job.ckpt.tokenizer)
    length = job.settings.max_length
    features = {}
    for split, examples in job.examples.items():
        features[split] = job.kind.features(examples, tokenizer, length, for_training=split == "train")
        if not features[split]:
            raise UserError(f"no answer fits a sequence of {length} tokens: raise --max-length")
    return replace(job, features=features)


def collate(features: Sequence[Feature | Window]) -> Batch:
    ids, mask = map(torch.from_numpy, pad([feature.ids for feature in features], pad_id=0))
    segments = torch.arange(ids.size(1)) >= torch.tensor([feature.second for feature in features])[:, None]
    return Batch(ids, segments.long(), Packing.of(mask))


def training_batch(features: Sequence[Feature | Window]) -> Batch:
    """The longest comes first. That leaves the loss as it is, and lets sequences of one length attend together."""
    features = sorted(features, key=lambda feature: -len(feature.ids))
    return collate(features)._replace(targets=torch.tensor([feature.target for feature in features]))


def shuffled_batches(features: Sequence[Any], size: int, seed: int) -> Iterator[list[Any]]:
    rng = random.Random(seed)
    while True:
        order = rng.sample(features, len(features))
        for start in range(0, len(order), size):
            yield order[start : start + size]


# Metrics, each from predictions and labels to at most 1.

Answers = Sequence[tuple[int, str]]  # one question's right answers, each with the character at which it starts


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


# The three kinds of task: a class, a score, or a span of the text.


class Kind(ABC):
    """It turns examples into features, and gives the network, the loss, the predictions and their metrics."""

    metrics: ClassVar[dict[str, Callable[[Any, Any], float]]]

    @abstractmethod
    def features(self, examples: Examples, tokenizer: Tokenizer, length: int, for_training: bool) -> list[Any]: ...
    @abstractmethod
    def network(self, encoder: Encoder, classes: Sequence[str], pooling: str = "cls") -> Network: ...
    @abstractmethod
    def loss(self, logits: Tensor, targets: Tensor, mask: Tensor) -> Tensor: ...
    @abstractmethod
    def predictions(self, examples: Examples, features: Sequence[Any], logits: Logits) -> list[Any]: ...

    def probabilities(self, examples: Examples, features: Sequence[Any], logits: Logits) -> list[Any]:
        """Each prediction's probability, or None where there is no such thing."""
        return [None for _ in examples]

    @classmethod
    def score(cls, metric: str, predictions: Any, labels: Any) -> float:
        return 100 * cls.metrics[metric](predictions, labels)


class Classes(Kind):
    """One class for a text, or for a pair of texts."""

    metrics = {"accuracy": accuracy, "f1": f1, "matthews": matthews}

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

    def network(self, encoder: Encoder, classes: Sequence[str], pooling: str = "cls") -> Network:
        """For BERT, a model.SequenceClassifier: the first token's state, a dense layer with tanh, and a linear one."""
        return encoder.sequence_classifier(len(classes) or 1, pooling)

    def loss(self, logits: Tensor, targets: Tensor, mask: Tensor) -> Tensor:
        return F.cross_entropy(logits, targets)  # (B, C) and (B,)

    def predictions(self, examples: Examples, features: Sequence[Any], logits: Logits) -> list[Any]:
        return [int(one.argmax()) for one in logits]

    def probabilities(self, examples: Examples, features: Sequence[Any], logits: Logits) -> list[Any]:
        return [likeliest_share(one) for one in logits]


def likeliest_share(logits: np.ndarray) -> float:
    """The largest value of the logits' softmax."""
    return float(1 / np.exp(logits - logits.max()).sum())


class Scores(Classes):
    """A number in place of the class, from one output."""

    metrics = {"spearman": spearman, "pearson": pearson}
    probabilities = Kind.probabilities  # it has none

    def loss(self, logits: Tensor, targets: Tensor, mask: Tensor) -> Tensor:
        return F.mse_loss(logits.squeeze(1), targets.float())

    def predictions(self, examples: Examples, features: Sequence[Any], logits: Logits) -> list[Any]:
        return [float(one[0]) for one in logits]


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


@dataclass(frozen=True)
class Spans(Kind):
    max_answer: int = MAX_ANSWER

    metrics = {"f1": answer_f1, "exact_match": exact_match}

    @classmethod
    def fitting(cls, examples: Examples, tokenizer: Tokenizer) -> Spans:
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

    def network(self, encoder: Encoder, classes: Sequence[str], pooling: str = "cls") -> Network:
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


def answer_tokens(offsets: np.ndarray, start: int, text: str) -> tuple[int, int]:
    """The first and last token that overlap the answer, or (-1, -1)."""
    begins, ends = offsets.T
    overlapping = np.flatnonzero((begins < ends) & (ends > start) & (begins < start + len(text)))
    return (int(overlapping[0]), int(overlapping[-1])) if len(overlapping) else (-1, -1)


# The command.


def task_names(names: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(one for name in names for one in (GLUE if name == "glue" else [name])))


def runtime_of(flags: Flags) -> Runtime:
    runtime = Runtime(flags.get("device", Settings.device), flags.get("precision", Settings.precision))
    if runtime.ranks > 1:
        raise UserError("fine-tuning uses one device: run it with python, one process for each task or seed")
    return runtime


def read_jobs(argv: Sequence[str]) -> list[Job]:
    """A job for each task, unless a flag, the checkpoint or a file is beyond the paper."""
    flags = cli.parse_paper_flags(Settings, __doc__, argv)
    runtime_of(flags)  # a device that cannot be used shows before any download
    ckpt = checkpoint.load_paper_model(flags["ckpt"])
    return [read_job(TASKS[name], flags, ckpt) for name in task_names(flags["task"])]


def run_jobs(jobs: Sequence[AnyJob], run: Callable[[AnyJob, Path, Runtime], Path]) -> None:
    settings, ckpt = jobs[0].settings, jobs[0].ckpt
    runtime = runtime_of(jobs[0].flags)
    runtime.tune(ckpt.config)
    out = results.choose_folder(settings.out, settings.ckpt, ckpt.path, settings.from_scratch)
    job_folders = {run(job, out, runtime): job.settings.seeds for job in jobs}
    scoreboard.show(out, job_folders, GLUE)


def main(argv: Sequence[str] | None = None) -> None:
    argv = sys.argv[1:] if argv is None else argv
    jobs = cli.unless_beyond_the_paper(read_jobs, argv)  # all are read first, so that a mistake shows at once
    if jobs is None:  # a flag, the checkpoint or a file is beyond the paper
        from extras.finetuning import command

        return command.main(argv)
    checkpoint.announce(jobs[0].settings.ckpt, jobs[0].ckpt)
    run_jobs(jobs, run_job)


if __name__ == "__main__":
    cli.run(main, memory_advice="lower --batch-size or --max-length")
