"""What a row of finetune.TASKS holds, and a job: one of those tasks with its settings and its examples."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol

from support.seams.kind import Example, Kind
from support.weights.checkpoint import Checkpoint

Splits = dict[str, list[Example]]
Metrics = dict[str, Callable[[Any, Any], float]]  # the first is the task's score


class Files(Protocol):
    """How a task's predictions are written. Those of a published task also have `read`."""

    repo: ClassVar[str | None]  # its data set on the Hub; None for a user's own task
    has_test: ClassVar[bool]

    def write(
        self, folder: Path, job: "Job", split: str, predicted: Sequence[Any], probabilities: Sequence[Any]
    ) -> None:
        """Into a seed's folder."""

    def joined(self, folder: Path, job: "Job", split: str) -> Iterator[dict[str, Any]]:
        """The input's rows, with the predictions in that folder."""


class Recipe(NamedTuple):
    epochs: int  # at most
    batch_size: int
    max_length: int
    eval_share: float  # of all steps, from one dev score to the next


@dataclass(frozen=True)
class Task:
    name: str
    title: str
    kind: Kind
    metrics: Metrics
    classes: tuple[str, ...] | None  # in the Hub's order; None if the training file gives them
    files: Files
    recipe: Recipe
    rehearsal_rows: tuple[int, int] = (512, 256)  # of train and of dev
    kinds: Mapping[str, tuple[Kind, Metrics]] = field(default_factory=dict)  # for a user's own: what --kind picks from

    @property
    def metric(self) -> str:
        return next(iter(self.metrics))


@dataclass(frozen=True)
class Job:
    """Ready to run with any seed."""

    task: Task
    settings: Any  # finetune.Settings
    source: Checkpoint
    classes: Sequence[str]
    examples: Splits
    paths: dict[str, list[Path]] = field(default_factory=dict)  # by split; a dev set that was held out has none
    rows: dict[str, list[Any]] = field(default_factory=dict)  # by split, from Kind.rows
    folder: Path = Path()  # of the seed that is running

    @property
    def scored_splits(self) -> list[str]:
        return [split for split in self.examples if split != "train"]

    @property
    def predicted_split(self) -> str:
        """The one whose predictions a user wants to see."""
        return "test" if "test" in self.examples else "dev"


class Outcome(NamedTuple):
    """Of one seed."""

    network: Any
    history: list[tuple[int, float]]  # each step that was scored, with its dev score
    predictions: dict[str, list[Any]]  # by split
    probabilities: dict[str, list[Any]]
    scores: dict[str, dict[str, float]]  # by split and metric
