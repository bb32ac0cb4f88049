"""What a pretraining run is made of, and what its steps are."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from data import Rows
from support import checkpoint
from support.checkpoint import Checkpoint
from support.pretraining.budget import Budget
from support.task import Task


class MicroBatch(NamedTuple):
    inputs: Any  # from Task.pack
    counts: Tensor  # for each term of the loss, the tokens that it scores over all ranks and micro-batches
    rows: int
    is_static: bool = False  # whether it was filled up to a shape that is compiled


class Step(NamedTuple):
    parts: list[MicroBatch]  # this rank's
    tokens: int  # over all ranks
    epoch: float  # once it is taken


@dataclass(frozen=True)
class Run:
    settings: Any  # train.Settings
    task: Task
    network: Any  # a module with an `encoder`
    rows: Rows
    held_out: Any  # one batch
    record: dict[str, Any]  # what config.json and every checkpoint say about the run

    @property
    def budget(self) -> Budget:
        return Budget.of(self.settings, len(self.rows))

    def snapshot(self, **state: Any) -> Checkpoint:
        head = {"kind": self.settings.objective}
        return checkpoint.contents(self.network, self.rows.corpus.tokenizer.definition(), head, **self.record, **state)
