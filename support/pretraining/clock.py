"""Training time by rank 0's clock, and whether to stop. One small collective a step gives all ranks the same."""

import contextlib
import os
import signal
import time
from collections.abc import Iterator

import torch

from support.runtime import Runtime
from support.signals import STOP_SIGNALS, catching

LAUNCHED = time.monotonic()
LAUNCHER = os.getppid()


class Clock:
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

        own = torch.tensor([step, wants_stop, signal.SIGCONT in signals], dtype=torch.float64)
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
    with catching(*STOP_SIGNALS, signal.SIGCONT) as signals:
        yield Clock(runtime, seconds, exit_after, signals)
