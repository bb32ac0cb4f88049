"""How far a run has got, and how far it may go. It has a step limit and a time limit; the one further along counts."""

import contextlib
import os
import signal
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from support.cli import STOP_SIGNALS, catching, show_duration
from support.runtime import Runtime

LIMITS = ("day_length", "epochs", "steps")  # the settings that make a budget, beside the number of days
LAUNCHED = time.monotonic()
LAUNCHER = os.getppid()
RESUMED = [one for one in signal.Signals if one.name == "SIGCONT"]  # which Windows lacks


class Progress(NamedTuple):
    step: int = 0
    epoch: float = 0.0
    tokens: int = 0  # real ones, over all ranks
    seconds: float = 0.0  # of training


@dataclass(frozen=True)
class Budget:
    steps: int
    seconds: float  # may be infinite
    days: int

    def share(self, step: int, seconds: float) -> float:
        return min(1.0, max(step / self.steps, seconds / self.seconds))

    def days_done(self, done: Progress) -> int:
        if done.seconds >= self.seconds:
            return self.days
        return max(self.days * done.step // self.steps, int(self.days * done.seconds / self.seconds))

    def is_spent(self, done: Progress) -> bool:
        return self.days_done(done) >= self.days

    def forecast(self, earlier: Progress, done: Progress) -> str:
        """At the speed since `earlier`. A launch's first steps are slow, and must be left out."""
        step_time = max(1e-9, (done.seconds - earlier.seconds) / (done.step - earlier.step))
        needed = done.seconds + (self.steps - done.step) * step_time
        if needed <= self.seconds:
            return f"the step limit ({self.steps:,}) will end the run, after about {show_duration(needed)}"
        reached = done.step + (self.seconds - done.seconds) / step_time
        return f"the time limit ({show_duration(self.seconds)}) will end the run, at about step {reached:,.0f}"


class Clock:
    """Training time by rank 0's clock, and whether to stop. One small all-reduce a step gives all ranks the same."""

    def __init__(self, runtime: Runtime, seconds: float, exit_after: float | None, signals: list[int]) -> None:
        self.runtime = runtime
        self.seconds = seconds
        self.exit_after = exit_after
        self.signals = signals
        self.stop = False
        self.last_tick = time.monotonic()
        self.last_step = 0.0

    def tick(self) -> float:
        """Call after each step. Returns the training time so far."""
        now = time.monotonic()
        signals = {self.signals.pop() for _ in range(len(self.signals))}
        is_orphaned = "TORCHELASTIC_RUN_ID" in os.environ and os.getppid() != LAUNCHER
        wants_stop = is_orphaned or not signals.isdisjoint(STOP_SIGNALS)
        step = 0.0
        if self.runtime.rank == 0:
            step = now - self.last_tick
            wants_stop |= self.exit_after is not None and now - LAUNCHED >= self.exit_after

        own = torch.tensor([step, wants_stop, not signals.isdisjoint(RESUMED)], dtype=torch.float64)
        step, stop, was_suspended = self.runtime.sum(own).tolist()
        if not was_suspended:  # or else the step counts like the one before
            self.last_step = step
        self.seconds += self.last_step
        self.last_tick = now
        self.stop = bool(stop)
        return self.seconds

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Evaluating and saving are not training time."""
        self.runtime.wait_for_device()
        start = time.monotonic()
        yield
        self.last_tick += time.monotonic() - start


@contextlib.contextmanager
def running_clock(runtime: Runtime, seconds: float, exit_after: float | None) -> Iterator[Clock]:
    with catching(*STOP_SIGNALS, *RESUMED) as signals:
        yield Clock(runtime, seconds, exit_after, signals)
