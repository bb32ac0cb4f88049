"""How far a run has got, and how far it may go. It has a step limit and a time limit; the one further along counts."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from support.cli import show_duration
from support.pretraining.clock import Clock
from support.pretraining.settings import Settings


class Progress(NamedTuple):
    step: int = 0
    epoch: float = 0.0
    tokens: int = 0  # real ones, over all ranks
    seconds: float = 0.0  # of training

    def after(self, batch: Any, seconds: float) -> "Progress":
        return Progress(self.step + 1, batch.epoch, self.tokens + batch.tokens, seconds)


@dataclass(frozen=True)
class Budget:
    steps: int
    seconds: float  # may be infinite
    days: int

    @classmethod
    def of(cls, settings: Settings, rows: int) -> "Budget":
        epoch_steps = (settings.epochs or math.inf) * rows / settings.batch_size
        steps = math.ceil(min(settings.steps or math.inf, epoch_steps))
        return cls(steps, settings.days * (settings.day_length or math.inf), settings.days)

    def share(self, step: int, seconds: float) -> float:
        return min(1.0, max(step / self.steps, seconds / self.seconds))

    def steps_from(self, done: Progress, clock: Clock) -> Iterator[tuple[int, float]]:
        """Each step to come, with the share spent by the time that it is asked for, which all ranks agree on."""
        return ((step, self.share(step, clock.seconds)) for step in itertools.count(done.step))

    def days_done(self, done: Progress) -> int:
        if done.seconds >= self.seconds:
            return self.days
        return max(self.days * done.step // self.steps, int(self.days * done.seconds / self.seconds))

    def is_spent(self, done: Progress) -> bool:
        return self.days_done(done) >= self.days

    def forecast(self, done: Progress) -> str:
        needed = self.steps * done.seconds / done.step
        if needed <= self.seconds:
            return f"the step limit ({self.steps:,}) will end the run, after about {show_duration(needed)}"
        reached = self.seconds * done.step / done.seconds
        return f"the time limit ({show_duration(self.seconds)}) will end the run, at about step {reached:,.0f}"
