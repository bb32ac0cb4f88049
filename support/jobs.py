"""From finetune.py's flags to a job, which is a task with its settings and its examples; and resuming inside a seed."""

import contextlib
import random
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from objectives import OBJECTIVES
from support import extra
from support.benchmarks import Example, Paths, Splits, check_labelled, find_splits
from support.checkpoint import Checkpoint, read_tensors, write_tensors
from support.cli import STOP_SIGNALS, UserError, catching, flag, note, refuse_stray
from support.files import remove_drafts
from support.optimizer import Optimizer
from support.tokenizer import Tokenizer

RESUME_FILE = "resume.pt"  # in a seed's folder, until that has its result
SAVE_EVERY = 300  # seconds


class Metric(NamedTuple):
    name: str
    function: Callable[[Any, Any], float]  # of predictions and labels
    scale: float = 100  # to the points in which it is reported
    lower_is_better: bool = False

    def is_better(self, score: float, than: float | None) -> bool:
        return than is None or (score < than if self.lower_is_better else score > than)


class Recipe(NamedTuple):
    epochs: int  # at most
    batch_size: int
    max_length: int
    eval_share: float  # of all steps, from one dev score to the next


@dataclass(frozen=True)
class DownstreamTask:
    name: str
    title: str
    kind: Any  # a finetune.Kind
    metrics: Sequence[Metric]  # the first is the task's score
    classes: Sequence[str]  # in the Hub's order
    files: Any  # reads and writes them, as a GlueTable or SquadFiles does
    recipe: Recipe
    rehearsal_examples: tuple[int, int] = (512, 256)  # of train and of dev

    @property
    def metric(self) -> Metric:
        return self.metrics[0]

    def rehearsal_settings(self, asked: Any) -> dict[str, Any]:
        train, dev = self.rehearsal_examples
        return {"seeds": (1,), "epochs": 2, "max_train": train, "max_eval": dev}

    def read(self, settings: Any, source: Checkpoint, glue: Collection[str], is_only: bool) -> "Job":
        """`glue` names GLUE's tasks, and `is_only` says whether the command has no other task."""
        wanted = ["dev"]
        if predicting := extra(eval_only=settings.eval_only):
            predicting.fitted_weights(source, self, aloud=True)
        else:
            wanted.append("train")
        if settings.predict and self.files.has_test:
            wanted.append("test")
        found = find_splits(self, settings.data, glue, is_only)
        for split in wanted:
            if split not in found:
                example = f"{split}.tsv or .json"
                raise UserError(f"--data {settings.data} has no {split} file for {self.name}, such as {example}")
        paths = {split: files for split, files in found.items() if split.removesuffix("_mismatched") in wanted}
        return Job(self, settings, source, self.read_splits(paths, settings.encoding), paths)

    def read_splits(self, paths: Paths, encoding: str | None = None) -> Splits:
        splits = self.files.read(paths, self.classes, encoding)
        check_labelled(self.name, splits, paths)
        return splits

    def finish(self, job: "Job", folder: Path) -> None:
        """Called with the job's folder, once all its seeds have their results."""
        if job.settings.predictions:
            job.predicting.write_best_predictions(job, folder)


@dataclass(frozen=True)
class Job:
    """Ready to run with any seed."""

    task: DownstreamTask
    settings: Any  # finetune.Settings
    source: Checkpoint
    examples: Splits
    paths: Paths
    details: dict[str, Any] = field(default_factory=dict)  # more for its job.json
    features: dict[str, list[Any]] = field(default_factory=dict)  # by split, from `with_features`
    folder: Path = Path()  # of the seed that is running
    variant: dict[str, Any] = field(default_factory=dict)  # what no flag sets, but changes the result
    formers: Sequence["Job"] = ()  # what the same command meant in earlier releases, the latest first

    @property
    def scored_splits(self) -> list[str]:
        return [split for split in self.examples if split != "train"]

    @property
    def predicting(self) -> Any:
        """The extra that writes more than the scores and the dev predictions, if a flag asks for more."""
        flags = self.settings
        return extra(save_best=flags.save_best, predict=flags.predict, predictions=flags.predictions)


class Evaluation(NamedTuple):
    predictions: list[Any]  # for each example of a split
    probabilities: list[Any]
    scores: dict[str, float]  # by metric


class Outcome(NamedTuple):
    network: Any
    history: list[tuple[int, float]]  # each step that was scored, with its dev score
    splits: dict[str, Evaluation]


def read_jobs(
    tasks: Sequence[DownstreamTask], asked: Any, given: Collection[str], source: Checkpoint, glue: Collection[str]
) -> list[Job]:
    """`asked` is a finetune.Settings, of which the user set the fields `given`."""
    refuse_stray(asked, given, "--task", [task.name for task in tasks])
    if source.pretraining and source.head.kind not in OBJECTIVES:
        extra(objective=source.head.kind).note_what_is_fine_tuned(source.head.kind)
    jobs = []
    for task in tasks:
        settings = resolve_settings(task, asked, given, source)
        job = task.read(settings, source, glue, is_only=len(tasks) == 1)
        for split, examples in job.examples.items():
            if split == "train":
                job.examples[split] = sample(examples, settings.max_train)
            elif split.startswith("dev"):
                job.examples[split] = sample(examples, settings.max_eval)
        first = replace(job.settings, lr=asked.lr, dropout=asked.dropout)  # the first release's, for any checkpoint
        jobs.append(replace(job, formers=[*job.formers, replace(job, settings=first)]))
    return jobs


def resolve_settings(task: DownstreamTask, asked: Any, given: Collection[str], source: Checkpoint) -> Any:
    """The user's flags, and for the rest the paper's values for the task, a rehearsal's or an extra's."""
    defaults: dict[str, Any] = {
        "epochs": task.recipe.epochs,
        "batch_size": task.recipe.batch_size,
        "max_length": task.recipe.max_length,
        "pooling": source.head.pooling or "cls",
    }
    if recipe := extra(recipe=source.settings.get("recipe")):
        defaults |= recipe.fine_tuning_defaults(asked, source)
    if source.rehearsal:
        defaults |= (small := task.rehearsal_settings(asked))
        if used := [f"{flag(key)} {1 if key == 'seeds' else small[key]}" for key in small if key not in given]:
            note(f"this is a rehearsal checkpoint, so {task.name} runs with {' '.join(used)}")
    if asked.eval_only:
        defaults["max_length"] = source.head.max_length or defaults["max_length"]
    settings = replace(asked, **{key: value for key, value in defaults.items() if key not in given})

    limit = source.config.max_length
    if settings.max_length > limit:
        note(f"sequences are capped at the checkpoint's {limit} positions, not {settings.max_length}")
    seeds = (1,) if settings.eval_only else settings.seeds
    max_length = min(settings.max_length, limit)
    return replace(settings, seeds=seeds, max_length=max_length, epochs=float(settings.epochs))


def sample(examples: list[Example], most: int | None) -> list[Example]:
    """The same for every seed and checkpoint. Unlabelled examples are the last to be taken."""
    if most is None or most >= len(examples):
        return examples
    order = random.Random(0).sample(range(len(examples)), len(examples))
    order.sort(key=lambda number: examples[number].label is None)
    return [examples[number] for number in sorted(order[:most])]


def with_features(job: Job) -> Job:
    tokenizer = Tokenizer(job.source.tokenizer)
    length = job.settings.max_length
    features = {}
    for split, examples in job.examples.items():
        features[split] = job.task.kind.features(examples, tokenizer, length, for_training=split == "train")
        if not features[split]:
            raise UserError(f"no answer fits a sequence of {length} tokens: raise --max-length")
    return replace(job, features=features)


# Going on inside a seed. A signal costs nothing, and a kill at most the steps since the last save.


@dataclass
class State:
    path: Path
    network: nn.Module
    optimizer: Optimizer
    steps: int
    signals: list[int]

    step: int = 0  # that have been taken
    history: list[tuple[int, float]] = field(default_factory=list)
    best: float | None = None  # of the dev scores
    best_weights: dict[str, Tensor] = field(default_factory=dict)
    stale: int = 0  # dev scores since the best
    kept = ("step", "history", "best", "best_weights", "stale")

    def steps_left(self, batches: Iterator[Any]) -> Iterator[tuple[int, Any]]:
        """Each step, counted from 1, with its batch. Between two of them it saves, if that is due."""
        saved_at = time.monotonic()
        while self.step < self.steps:
            if time.monotonic() - saved_at > SAVE_EVERY:
                self.save()
                saved_at = time.monotonic()
            try:
                if self.signals:
                    raise UserError(f"stopped at step {self.step:,}")
                batch = next(batches)
            except UserError:  # that, or a dead worker
                self.save()
                raise
            self.step += 1
            yield self.step, batch

    def save(self) -> None:
        stored: dict[str, Any] = {name: getattr(self, name) for name in self.kept}
        stored |= {"model": self.network.state_dict(), "optimizer": self.optimizer.state_dict()}
        stored["dropout"] = {"cpu": torch.get_rng_state()}
        if (device := self.optimizer.scale.device).type != "cpu":
            stored["dropout"][device.type] = torch.get_device_module(device).get_rng_state(device)
        write_tensors(self.path, stored)

    def load(self) -> None:
        stored = {"step": self.steps} | read_tensors(self.path)
        vars(self).update({name: stored[name] for name in self.kept if name in stored})
        if "model" in stored:  # or else its training is over
            self.network.load_state_dict(stored["model"])
            self.optimizer.load_state_dict(stored["optimizer"])
            torch.set_rng_state(stored["dropout"].pop("cpu"))
            if (device := self.optimizer.scale.device).type in stored["dropout"]:
                torch.get_device_module(device).set_rng_state(stored["dropout"][device.type], device)


@contextlib.contextmanager
def resumable(folder: Path, title: str, network: nn.Module, optimizer: Optimizer, steps: int) -> Iterator[State]:
    """The caller holds the folder's lock. What training ends with is saved too, since predicting may be stopped."""
    remove_drafts(folder)
    with catching(*STOP_SIGNALS) as signals:
        state = State(folder / RESUME_FILE, network, optimizer, steps, signals)
        if state.path.exists():
            state.load()
            print(f"{title}: {'trained before' if state.step == steps else f'resuming after step {state.step:,}'}")
        yield state
        with contextlib.suppress(UserError):  # a disk too full for this may still take the scores
            write_tensors(state.path, {"history": state.history, "best_weights": state.best_weights})
        if signals:
            raise UserError("stopped after the last step")
