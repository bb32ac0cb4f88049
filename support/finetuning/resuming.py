"""Going on inside a seed. A signal costs nothing, and a kill at most the steps since the last save."""

import contextlib
import math
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from support.cli import UserError
from support.files import remove_drafts, replacing
from support.optimizer import Optimizer
from support.signals import STOP_SIGNALS, catching
from support.tensors import read_tensors

FILE = "resume.pt"  # in a seed's folder, until that has its result
SAVE_EVERY = 300  # seconds
KEPT = ("step", "history", "best", "best_weights", "stale")


class State:
    def __init__(self, path: Path, network: nn.Module, optimizer: Optimizer, steps: int, signals: list[int]) -> None:
        self.path = path
        self.network = network
        self.optimizer = optimizer
        self.steps = steps
        self.signals = signals
        self.device = next(network.parameters()).device

        self.step = 0  # that have been taken
        self.history: list[tuple[int, float]] = []
        self.best = -math.inf
        self.best_weights: dict[str, Tensor] = {}
        self.stale = 0

    def steps_left(self) -> Iterator[int]:
        """Counted from 1. Between two of them it saves, if that is due."""
        saved_at = time.monotonic()
        while self.step < self.steps:
            self.stop_if_asked()
            if time.monotonic() - saved_at > SAVE_EVERY:
                self.save()
                saved_at = time.monotonic()
            self.step += 1
            yield self.step

    def stop_if_asked(self) -> None:
        if self.signals:
            self.save()
            raise UserError(f"stopped and saved at step {self.step:,}; the same command resumes")

    def save(self) -> None:
        stored: dict[str, Any] = {name: getattr(self, name) for name in KEPT}
        stored |= {"model": self.network.state_dict(), "optimizer": self.optimizer.state_dict()}
        stored["dropout"] = {"cpu": torch.get_rng_state()}
        if self.device.type != "cpu":
            stored["dropout"][self.device.type] = torch.get_device_module(self.device).get_rng_state(self.device)
        with replacing(self.path) as file:
            torch.save(stored, file)

    def load(self) -> None:
        stored = read_tensors(self.path)
        for name in KEPT:
            setattr(self, name, stored[name])
        self.network.load_state_dict(stored["model"])
        self.optimizer.load_state_dict(stored["optimizer"])
        torch.set_rng_state(stored["dropout"]["cpu"])
        if self.device.type in stored["dropout"].keys() - {"cpu"}:
            torch.get_device_module(self.device).set_rng_state(stored["dropout"][self.device.type], self.device)


@contextlib.contextmanager
def resumable(folder: Path, title: str, network: nn.Module, optimizer: Optimizer, steps: int) -> Iterator[State]:
    """The caller holds the folder's lock."""
    remove_drafts(folder)
    numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
    with catching(*numbers) as signals:
        state = State(folder / FILE, network, optimizer, steps, signals)
        if state.path.exists():
            state.load()
            print(f"{title}: resuming after step {state.step:,}")
        yield state
        state.step = steps  # also if it stopped early
        state.stop_if_asked()
