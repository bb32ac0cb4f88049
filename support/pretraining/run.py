"""What a pretraining run is made of, and what its steps are."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from data import Rows
from support.pretraining.budget import Budget
from support.pretraining.settings import Settings
from support.seams.task import Task
from support.weights.checkpoint import Checkpoint, Head

CORPUS = "corpus (--data)"  # among a run's inputs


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
    settings: Settings
    task: Task
    network: Any  # a module with an `encoder`
    rows: Rows
    held_out: Any  # one batch
    inputs: dict[str, str | None]  # hashes of the files that it depends on
    earlier: Path | None = None  # the checkpoint that it continues
    rows_seen: int = 0  # by the runs that it continues
    lr_share: float = 1.0  # below 1 if it is short beside those

    @property
    def budget(self) -> Budget:
        return Budget.of(self.settings, len(self.rows))

    @property
    def peak_lr(self) -> float:
        return self.lr_share * self.settings.lr

    @property
    def sources(self) -> list[str]:
        return self.rows.corpus.meta["sources"]

    @property
    def is_rehearsal(self) -> bool:
        return self.sources == ["sample"]

    def snapshot(self) -> Checkpoint:
        head = Head(kind=self.settings.objective)
        return Checkpoint.of(self.network, self.task.tokenizer.definition(), head, self.settings, self.is_rehearsal)
