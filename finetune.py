"""Fine-tune a checkpoint on GLUE, SQuAD or your own classes: python finetune.py --task mnli --ckpt day5.pt

The protocol is the paper's (appendix C.3 and Table 2): score the dev set often, stop when it no longer improves,
and report the best dev score over five seeds. Picking the best flatters it, so the last score is kept beside it.
Read the task table first, then `finetune`. SQuAD's windows and spans are in support/squad.py.

Shapes: B rows, T tokens, C classes.
"""

import dataclasses
import math
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from torch import Tensor, nn
from tqdm import tqdm

from model import Packing, SequenceClassifier, TokenClassifier
from support import benchmarks, checkpoint, cli, feed, pretrained, results, squad
from support.benchmarks import Example
from support.checkpoint import Checkpoint
from support.cli import UserError, note, option
from support.devices import PRECISIONS, avoid_cudnn_attention, device_name, keep_freed_memory
from support.files import digest, lock, make_folder, read_json, write_json
from support.flash import flash_works
from support.optimizer import Optimizer
from support.runtime import Runtime, seed_of
from support.tokenizer import Tokenizer

__all__ = ["Settings", "main"]


# Metrics, each from predictions and labels to at most 1.


def accuracy(predictions: ArrayLike, labels: ArrayLike) -> float:
    return float(np.equal(predictions, labels).mean())


def f1(predictions: ArrayLike, labels: ArrayLike, positive: int = 1) -> float:
    said, true = np.equal(predictions, positive), np.equal(labels, positive)
    return float(2 * (said & true).sum() / max(1, said.sum() + true.sum()))


def macro_f1(predictions: ArrayLike, labels: ArrayLike) -> float:
    return float(np.mean([f1(predictions, labels, positive) for positive in np.union1d(predictions, labels)]))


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


# Tasks and settings. The numbers are the paper's Table 2 unless marked as ours.


@dataclass(frozen=True)
class Task:
    classes: tuple[str, ...]  # in the Hub's order; none for a score, a span, or classes still to be inferred
    metrics: tuple[Callable[[Any, Any], float], ...]  # the first is the task's score
    epochs: int = 20
    batch_size: int = 32
    max_length: int = 128
    eval_share: float = 0.01  # of all steps, from one dev score to the next


TASKS = {
    "cola": Task(("unacceptable", "acceptable"), (matthews,)),
    "sst2": Task(("negative", "positive"), (accuracy,)),
    "mrpc": Task(("not_equivalent", "equivalent"), (accuracy, f1)),
    "stsb": Task((), (spearman, pearson)),
    "qqp": Task(("not_duplicate", "duplicate"), (f1, accuracy)),
    "mnli": Task(("entailment", "neutral", "contradiction"), (accuracy,)),
    "qnli": Task(("entailment", "not_entailment"), (accuracy,)),
    "rte": Task(("entailment", "not_entailment"), (accuracy,)),
    "squad": Task((), (squad.f1, squad.exact_match), epochs=10, batch_size=16, max_length=384, eval_share=0.005),
    "custom": Task((), (accuracy, macro_f1)),
}
WARM_UP_SHARE = 0.06
DROPOUT = 0.1
PATIENCE = 5  # scores in a row with no improvement; ours: counted after warm-up, since CoLA starts flat at 0
MIN_EVAL_STEPS = 20  # ours
REHEARSAL = {"seeds": (1,), "epochs": 2, "max_train": 512, "max_eval": 256}
SQUAD_REHEARSAL = {**REHEARSAL, "max_train": 128, "max_eval": 64}


@dataclass(frozen=True)
class Settings:
    """A default of 0 or "" is filled in by `settle`."""

    task: tuple[str, ...] = option(cli.REQUIRED, "one or more; glue is its eight", [*TASKS, "glue"], nargs="+")
    ckpt: str = option(cli.REQUIRED, "a checkpoint, its name under runs/, or a Hugging Face folder or id", cli.path)
    data: str | None = option(None, "a GLUE root or one task's folder (default: the Hub)", cli.path)
    out: str | None = option(None, "the results folder (default: beside the checkpoint)", cli.path)
    seeds: tuple[int, ...] = option((1, 2, 3, 4, 5), "one run for each", cli.at_least(0), nargs="+")
    epochs: float = option(0, "at most (default: 20; 10 for SQuAD)", cli.positive)
    lr: float = option(3e-5, "the peak learning rate", cli.positive)
    batch_size: int = option(0, "rows a step (default: 32; 16 for SQuAD)", cli.count)
    max_length: int = option(0, "the most tokens in a row (default: 128; 384 for SQuAD)", cli.at_least(8))
    max_train: int | None = option(None, "train on a fixed random sample of this many rows", cli.count)
    max_eval: int | None = option(None, "score a fixed random sample of this many dev rows", cli.count)
    eval_every: int | None = option(None, "steps between dev scores (default: 1% of all; 0.5% for SQuAD)", cli.count)
    no_early_stop: bool = option(False, "train for all the epochs", bool)
    from_scratch: bool = option(False, "the checkpoint's architecture and tokenizer, with fresh weights", bool)
    pooling: str = option(
        "", "the first token, or the mean of all (default: cls; mean after --recipe fast)", ["cls", "mean"]
    )
    eval_only: bool = option(False, "score a model that is already fine-tuned", bool)
    save_best: bool = option(False, "keep each seed's best model", bool)
    predict: bool = option(False, "write test predictions in the GLUE leaderboard's format", bool)
    encoding: str | None = option(None, "of the files that are not Unicode, such as cp1252", cli.encoding)
    device: str = option("auto", "cpu, mps, cuda or cuda:N", device_name)
    precision: str = option("auto", "auto is native bf16, else fp16 on a GPU and fp32 elsewhere", list(PRECISIONS))


def settle(given: dict[str, Any], name: str, source: Checkpoint) -> Settings:
    """The user's flags, laid over the paper's values for the task or a rehearsal's."""
    task = TASKS[name]
    defaults: dict[str, Any] = {"epochs": task.epochs, "batch_size": task.batch_size, "max_length": task.max_length}
    if source.get("rehearsal"):
        defaults |= (small := SQUAD_REHEARSAL if name == "squad" else REHEARSAL)
        if used := [f"{cli.flag(key)} {1 if key == 'seeds' else small[key]}" for key in small if key not in given]:
            note(f"this is a rehearsal checkpoint, so {name} runs with {' '.join(used)}")
    defaults["pooling"] = "mean" if source.get("settings", {}).get("recipe") == "fast" else "cls"
    if given.get("eval_only"):
        defaults |= {key: source["head"][key] for key in ("pooling", "max_length") if key in source["head"]}
        given = {**given, "seeds": (1,)}
    settings = Settings(**defaults | given)
    limit = checkpoint.config_of(source).max_length
    if settings.max_length > limit:
        note(f"rows are capped at the checkpoint's {limit} positions, not {settings.max_length}")
    return dataclasses.replace(settings, max_length=min(settings.max_length, limit), epochs=float(settings.epochs))


# From examples to batches.


class Row(NamedTuple):
    ids: list[int]
    second: int  # the position at which the second segment starts
    target: Any


Feature = Row | squad.Window


def encode(examples: Sequence[Example], tokenizer: Tokenizer, max_length: int) -> list[Row]:
    """One row an example. A pair that is too long loses tokens from the end of its longer text."""
    firsts = tokenizer.encode([example.text for example in examples])
    seconds = tokenizer.encode([example.text2 or "" for example in examples])
    room = max_length - len(tokenizer.join([], [])[0])
    rows = []
    for example, first, second in zip(examples, firsts, seconds, strict=True):
        if example.text2 is None:
            ids, second_start = tokenizer.join(first[: max_length - 2])
        else:
            first = first[: max(room - len(second), (room + (len(first) > len(second))) // 2)]
            ids, second_start = tokenizer.join(first, second[: room - len(first)])
        rows.append(Row(ids, second_start, example.label))
    return rows


class Batch(NamedTuple):
    ids: Tensor  # (B, T), padded to the longest row
    segments: Tensor  # (B, T)
    rows: Packing
    targets: Tensor | None = None


def pad(features: Sequence[Feature]) -> Batch:
    lengths = torch.tensor([len(feature.ids) for feature in features])
    positions = torch.arange(int(lengths.max()))
    mask = positions < lengths[:, None]
    ids = torch.zeros_like(mask, dtype=torch.int64)
    ids[mask] = torch.tensor([token for feature in features for token in feature.ids])
    segments = positions >= torch.tensor([feature.second for feature in features])[:, None]
    return Batch(ids, segments.long(), Packing.of(mask))


def training_batch(features: Sequence[Feature]) -> Batch:
    """With the longest rows first, which changes no mean and lets rows of one length attend together."""
    features = sorted(features, key=lambda feature: -len(feature.ids))
    return pad(features)._replace(targets=torch.tensor([feature.target for feature in features]))


def forward(network: nn.Module, batch: Batch, runtime: Runtime) -> Tensor:
    """Logits (B, C), or (B, T, 2) for the start and end of a span."""
    with runtime.autocast():
        logits = network(batch.ids, batch.rows, batch.segments).float()
    return logits.masked_fill(~batch.rows.mask[..., None], -math.inf) if logits.ndim == 3 else logits


def mean_loss(logits: Tensor, targets: Tensor) -> Tensor:
    if logits.shape[1:] == (1,):  # a score
        return F.mse_loss(logits.squeeze(1), targets.float())
    return F.cross_entropy(logits, targets)  # over classes, or over positions for both ends of a span


@dataclass(frozen=True)
class Job:
    """One task, ready to run with any seed."""

    name: str
    classes: tuple[str, ...]
    settings: Settings
    examples: dict[str, list[Example]]  # by split
    features: dict[str, Sequence[Any]]


@torch.no_grad()
def predict(network: nn.Module, job: Job, split: str, runtime: Runtime) -> list[Any]:
    """A class, a score or an answer for each example. Rows go in order of length, so that little is padding."""
    network.eval()
    features = job.features[split]
    logits: list[Any] = [None] * len(features)
    order = torch.tensor([len(feature.ids) for feature in features]).argsort(descending=True, stable=True)
    for numbers in order.split(2 * job.settings.batch_size):
        batch = feed.deliver(pad([features[number] for number in numbers.tolist()]), runtime)
        for number, row in zip(numbers.tolist(), forward(network, batch, runtime).cpu().numpy(), strict=True):
            logits[number] = row
    network.train()
    if any(np.isnan(row).any() for row in logits):
        raise UserError("the model's outputs are not numbers: try a lower --lr or another --precision")
    if job.name == "squad":
        return squad.decode(job.examples[split], features, logits)
    return [int(row.argmax()) if job.classes else float(row[0]) for row in logits]


def score(job: Job, split: str, predictions: Sequence[Any]) -> dict[str, float]:
    """The task's metrics, out of 100, over the rows that have a label."""
    pairs = [(p, e.label) for p, e in zip(predictions, job.examples[split], strict=True) if e.label is not None]
    metrics = TASKS[job.name].metrics if pairs else ()
    return {metric.__name__: 100 * metric(*zip(*pairs, strict=True)) for metric in metrics}


# The loop.


def shuffled_batches(features: Sequence[Feature], size: int, seed: int) -> Iterator[list[Feature]]:
    rng = random.Random(seed)
    while True:
        order = rng.sample(features, len(features))
        yield from (order[start : start + size] for start in range(0, len(order), size))


def train_step(network: nn.Module, optimizer: Optimizer, batch: Batch, lr: float, runtime: Runtime) -> None:
    assert batch.targets is not None
    optimizer.backward(mean_loss(forward(network, batch, runtime), batch.targets))
    optimizer.step(lr)


def finetune(network: nn.Module, job: Job, seed: int, runtime: Runtime) -> list[tuple[int, float]]:
    """Train, and leave the best weights in `network`. Returns each step that was scored, with its dev score."""
    settings, task, train = job.settings, TASKS[job.name], job.features["train"]
    steps = math.ceil(settings.epochs * math.ceil(len(train) / settings.batch_size))
    warm_up = math.ceil(WARM_UP_SHARE * steps)
    eval_every = settings.eval_every or max(MIN_EVAL_STEPS, round(task.eval_share * steps))
    optimizer = Optimizer(network, weight_decay=0.0, precision=runtime.precision)
    stream = map(training_batch, shuffled_batches(train, settings.batch_size, seed_of(seed, "order")))

    history, best, best_weights, stale = [], -math.inf, {}, 0
    with (
        feed.ahead([stream], runtime) as batches,
        tqdm(range(1, steps + 1), desc=f"{job.name}, seed {seed}", leave=False, disable=None) as bar,
    ):
        for step in bar:
            share = min(step / warm_up, (steps - step + 1) / (steps - warm_up + 1))
            train_step(network, optimizer, next(batches), settings.lr * share, runtime)
            if step % eval_every and step < steps:
                continue
            optimizer.check()
            dev = score(job, "dev", predict(network, job, "dev", runtime))[task.metrics[0].__name__]
            history.append((step, dev))
            if dev > best:
                best, stale = dev, 0
                best_weights = {name: weight.clone() for name, weight in network.state_dict().items()}
            elif step > warm_up:
                stale += 1
            bar.set_postfix_str(f"dev {dev:.2f}, best {best:.2f}")
            if bar.disable:
                print(f"{job.name}, seed {seed}, step {step:,} of {steps:,}: dev {dev:.2f}, best {best:.2f}")
            if stale >= PATIENCE and not settings.no_early_stop:
                break
    network.load_state_dict(best_weights)
    return history


def build(source: Checkpoint, job: Job) -> nn.Module:
    """The source's encoder under a fresh head, or under its own head with --eval-only."""
    settings, weights = job.settings, source["model"]
    encoder = checkpoint.encoder_of(source, fresh=settings.from_scratch, dropout=DROPOUT)
    network: nn.Module
    if job.name == "squad":
        network = TokenClassifier(encoder, outputs=2)
    else:
        activation = "tanh" if encoder.config.segments else "relu"  # DistilBERT, which has no segments, uses ReLU
        network = SequenceClassifier(encoder, len(job.classes) or 1, settings.pooling, activation)
        if "pooler.weight" in weights and not settings.from_scratch:
            checkpoint.load_weights(network.pooler, weights, "pooler.")
    if settings.eval_only:
        checkpoint.load_weights(network, pretrained.weights_for(source, job.name, job.classes))
    return network


def run_seed(source: Checkpoint, job: Job, seed: int, folder: Path, runtime: Runtime) -> None:
    """Fine-tune and score one seed, unless `folder` holds all that is asked for. result.json is written last."""
    settings, metric = job.settings, TASKS[job.name].metrics[0].__name__
    splits = {split: digest(examples) for split, examples in job.examples.items() if split != "train"}
    if (folder / "result.json").exists():
        has_splits = splits.items() <= read_json(folder / "result.json", results.FORMAT)["splits"].items()
        if has_splits and ((folder / "best.pt").exists() or not settings.save_best):
            print(f"{job.name}, seed {seed}: finished before")
            return

    torch.manual_seed(seed_of(seed, "fine-tuning"))
    network = build(source, job).to(runtime.device)
    history = [] if settings.eval_only else finetune(network, job, seed, runtime)
    scores: dict[str, float] = {}
    for split in splits:
        predictions = predict(network, job, split, runtime)
        results.write_predictions(folder, job.name, split, job.classes, job.examples[split], predictions)
        prefix = "" if split == "dev" else split.removeprefix("dev_") + "_"
        scores |= {prefix + name: value for name, value in score(job, split, predictions).items()}
    if settings.save_best:
        head: dict[str, Any] = {
            "kind": "span" if job.name == "squad" else "sequence",
            "task": job.name,
            "labels": list(job.classes or ["score"]),
        }
        head |= {"pooling": settings.pooling, "max_length": settings.max_length}
        record = {"settings": dataclasses.asdict(settings), "rehearsal": source.get("rehearsal", False)}
        checkpoint.write(folder / "best.pt", checkpoint.contents(network, source["tokenizer"], head, **record))
        print(f"{job.name}, seed {seed}: saved {folder / 'best.pt'}")
    result = {"seed": seed, "best": scores.get(metric), "last": history[-1][1] if history else scores.get(metric)}
    detail = {"scores": scores, "history": history, "splits": splits, "hardware": runtime.hardware()}
    write_json(folder / "result.json", {"format": results.FORMAT, **result, **detail})


# The command.


def read_job(name: str, settings: Settings, source: Checkpoint) -> Job:
    """Read and check the task's files. Its features are left to `with_features`."""
    files = benchmarks.find_splits(name, settings.data, only_task=len(task_names(settings.task)) == 1)
    needed = ["dev", *["train"] * (not settings.eval_only), *["test"] * (settings.predict and name != "squad")]
    if missing := [split for split in needed if split not in files]:
        raise UserError(
            f"--data {settings.data} has no {missing[0]} file for {name}, such as {missing[0]}.tsv or .json"
        )
    wanted = {*needed, *["test"] * (name == "custom")}
    files = {split: paths for split, paths in files.items() if split.removesuffix("_mismatched") in wanted}

    classes = TASKS[name].classes
    if settings.eval_only:
        classes = tuple(source["head"].get("labels", ())) if name == "custom" else classes
        pretrained.weights_for(source, name, classes, aloud=True)
    examples, classes = benchmarks.read_splits(name, files, classes, settings.encoding)
    for split, rows in examples.items():
        cap = settings.max_train if split == "train" else settings.max_eval if split.startswith("dev") else None
        if cap and cap < len(rows):  # the same sample for every seed and checkpoint, unlabelled rows last
            order = sorted(random.Random(0).sample(range(len(rows)), len(rows)), key=lambda i: rows[i].label is None)
            examples[split] = [rows[i] for i in sorted(order[:cap])]
    return Job(name, classes, settings, examples, features={})


def with_features(job: Job, tokenizer: Tokenizer) -> Job:
    length, features = job.settings.max_length, dict[str, Sequence[Any]]()
    for split, examples in job.examples.items():
        is_span = job.name == "squad"
        features[split] = (
            squad.windows(examples, tokenizer, length, split == "train")
            if is_span
            else encode(examples, tokenizer, length)
        )
        if not features[split]:
            raise UserError(f"no answer fits a row of {length} tokens: raise --max-length")
    return dataclasses.replace(job, features=features)


def describe(job: Job, source: Checkpoint, runtime: Runtime) -> dict[str, Any]:
    """What the scores depend on (the model, the settings and the data), and what a report shows beside them."""
    settings, train, dev = dataclasses.asdict(job.settings), job.examples.get("train", []), job.examples["dev"]
    recipe = ["epochs", "lr", "batch_size", "max_length", "max_train", "max_eval", "eval_every", "no_early_stop"]
    return {
        "metric": TASKS[job.name].metrics[0].__name__,
        "train_rows": len(train),
        "dev_rows": sum(example.label is not None for example in dev),
        "checkpoint": job.settings.ckpt,
        "model": {"hash": source["hash"], **{key: settings[key] for key in ("from_scratch", "eval_only", "pooling")}},
        "settings": {key: settings[key] for key in recipe} | {"precision": runtime.precision},
        "data": digest(job.classes, train, dev),
    }


def task_names(asked: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(name for task in asked for name in (results.GLUE if task == "glue" else [task])))


def main(argv: Sequence[str] | None = None) -> None:
    given = cli.parse(Settings, __doc__, argv)
    common, names = Settings(**given), task_names(given["task"])
    if common.eval_only and common.from_scratch:
        raise UserError("--eval-only scores trained weights, so it cannot go with --from-scratch")
    runtime = Runtime(common.device, common.precision)
    if runtime.ranks > 1:
        raise UserError("fine-tuning uses one device: run it with python, one process for each task or seed")
    keep_freed_memory()
    avoid_cudnn_attention()
    source = pretrained.load(common.ckpt)
    runtime.flash = flash_works(checkpoint.config_of(source), runtime)
    pretrained.advise(source, has_lr="lr" in given or common.from_scratch)
    jobs = [read_job(name, settle(given, name, source), source) for name in names]
    out = Path(common.out or results.default_folder(common.ckpt, source["path"], common.from_scratch))

    for job in (with_features(job, Tokenizer(source["tokenizer"])) for job in jobs):
        folder = results.open_job(out, job.name, describe(job, source, runtime))
        for seed in dict.fromkeys(job.settings.seeds):
            make_folder(folder / f"seed{seed}")
            with lock(folder / f"seed{seed}" / ".lock"):  # the same job elsewhere is waited for, not repeated
                run_seed(source, job, seed, folder / f"seed{seed}", runtime)
            merged = results.merge(out)
    print(f"\n{results.table(merged, names)}\n")
    print("Dev scores" if common.eval_only else "Each seed counts with its best dev score", f"({out / 'results.json'})")


if __name__ == "__main__":
    cli.run(main, memory_advice="lower --batch-size or --max-length")
