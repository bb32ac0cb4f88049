"""Going on inside a seed of a fine-tuning. A signal costs nothing, and a kill at most the steps since the last save."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import nn
from tqdm import tqdm

from support.checkpoint import Weights, read_tensors, write_tensors
from support.cli import STOP_SIGNALS, Item, UserError, catching
from support.files import Record, remove_drafts
from support.optimizer import Optimizer

RESUME_FILE = "resume.pt"  # in a seed's folder, until that has its result
SAVE_EVERY = 300  # seconds


@dataclass
class State:
    title: str
    path: Path
    network: nn.Module
    optimizer: Optimizer
    steps: int
    signals: list[int]
    bar: tqdm

    step: int = 0  # that have been taken
    history: list[tuple[int, float]] = field(default_factory=list)
    best: float | None = None  # of the dev scores
    best_weights: Weights = field(default_factory=dict)
    stale: int = 0  # dev scores since the best
    kept = ("step", "history", "best", "best_weights", "stale")

    def steps_left(self, batches: Iterator[Item]) -> Iterator[tuple[int, Item]]:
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
            self.bar.update()

    def show_score(self) -> None:
        scores = f"dev {self.history[-1][1]:.2f}, best {self.best:.2f}"
        self.bar.set_postfix_str(scores)
        if self.bar.disable:
            print(f"{self.title}, step {self.step:,} of {self.steps:,}: {scores}")

    def show_early_stop(self) -> None:
        reason = f"its last {self.stale} dev scores were below its best, {self.best:.2f}"
        tqdm.write(f"{self.title}: stopped early at step {self.step:,} of {self.steps:,}, as {reason}")

    def save(self) -> None:
        stored: Record = {name: getattr(self, name) for name in self.kept}
        stored |= {"model": self.network.state_dict(), "optimizer": self.optimizer.state_dict()}
        stored["dropout"] = {"cpu": torch.get_rng_state()}
        if (device := self.optimizer.scale.device).type != "cpu":
            stored["dropout"][device.type] = torch.get_device_module(device).get_rng_state(device)
        write_tensors(self.path, stored)

    def load(self) -> None:
        stored: Record = {"step": self.steps} | read_tensors(self.path)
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
    with catching(*STOP_SIGNALS) as signals, tqdm(desc=title, total=steps, leave=False, disable=None) as bar:
        state = State(title, folder / RESUME_FILE, network, optimizer, steps, signals, bar)
        if state.path.exists():
            state.load()
            news = "trained before" if state.step == steps else f"resuming after step {state.step:,}"
            tqdm.write(f"{title}: {news}")
            bar.n = bar.initial = bar.last_print_n = state.step
        yield state
        with contextlib.suppress(UserError):  # a disk too full for this may still take the scores
            write_tensors(state.path, {"history": state.history, "best_weights": state.best_weights})
        if signals:
            raise UserError("stopped after the last step")
