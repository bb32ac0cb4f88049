"""What a row of finetune.TASKS holds, and a job: one of those tasks with its settings and its examples."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol

from support.seams.kind import Example, Kind
from support.weights.checkpoint import Checkpoint

Splits = dict[str, list[Example]]


class Files(Protocol):
    """How a task is read, and how its predictions are written."""

    repo: ClassVar[str | None]  # its data set on the Hub; None for a user's own task
    has_test: ClassVar[bool]

    def read(
        self, paths: dict[str, list[Path]], classes: Sequence[str] | None, encoding: str | None
    ) -> tuple[Splits, Sequence[str]]:
        """Each split's examples, and the classes."""

    def write(self, folder: Path, job: "Job", split: str, predictions: Sequence[Any]) -> None: ...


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
    metrics: dict[str, Callable[[Any, Any], float]]  # the first is the task's score
    classes: tuple[str, ...] | None  # in the Hub's order; None if the training file gives them
    files: Files
    recipe: Recipe
    rehearsal_rows: tuple[int, int] = (512, 256)  # of train and of dev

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
    rows: dict[str, list[Any]]  # by split, from Kind.rows

    @property
    def scored_splits(self) -> list[str]:
        return [split for split in self.examples if split != "train"]


class Outcome(NamedTuple):
    """Of one seed."""

    network: Any
    history: list[tuple[int, float]]  # each step that was scored, with its dev score
    predictions: dict[str, list[Any]]  # by split
    scores: dict[str, dict[str, float]]  # by split and metric
