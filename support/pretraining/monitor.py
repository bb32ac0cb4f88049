"""Watching a run: when to log and to evaluate, and putting a step's figures into one line."""

from typing import Any

from torch import Tensor

from support.cli import show_duration
from support.optimizer import Optimizer
from support.pretraining.budget import Progress
from support.pretraining.display import Display
from support.pretraining.run_folder import RunFolder
from support.runtime import Runtime

EVAL_EVERY = 5000  # steps, beside the end of each day
FORECAST_AFTER = 10  # steps


class Monitor:
    def __init__(self, folder: RunFolder, optimizer: Optimizer, runtime: Runtime, start: Progress) -> None:
        self.folder = folder
        self.display = Display(shown=runtime.rank == 0)
        self.optimizer = optimizer
        self.runtime = runtime
        self.settings = folder.run.settings
        self.budget = folder.run.budget
        self.start = start
        self.logged = start
        self.line: dict[str, Any] = {}
        self.display.begin(folder.path, start.step, self.settings.tensorboard)

    def log(self, done: Progress, loss: Tensor, lr: float, norm: Tensor) -> None:
        """Call after every step, with each term of its loss. Only one that gets a line waits for the GPU."""
        if self.budget.is_spent(done) or done.step % self.settings.log_every == 0:
            terms = self.runtime.sum(loss)
            self.line = {"loss": float(terms.sum()), "lr": lr, "grad_norm": float(norm)}
            if len(weights := self.folder.run.task.terms) > 1:
                for name, term in zip(weights, terms.tolist(), strict=True):
                    self.line[f"{name}_loss"] = term / weights[name]
            seconds = max(done.seconds - self.logged.seconds, 1e-9)
            self.line["tokens_per_second"] = (done.tokens - self.logged.tokens) / seconds
            self.line["skipped_steps"] = int(self.optimizer.skipped)
            self.logged = done
        self.optimizer.watch()
        if not self.evaluation_due(done):  # otherwise the line waits for those figures
            self.write(done)

    def evaluation_due(self, done: Progress) -> bool:
        if self.budget.is_spent(done):
            return True
        if self.settings.eval_every:
            return done.step % self.settings.eval_every == 0
        return done.step % EVAL_EVERY == 0 or bool(self.folder.new_days(done))

    def log_held_out(self, done: Progress, figures: dict[str, Any]) -> None:
        self.line |= figures
        self.write(done)

    def write(self, done: Progress) -> None:
        if self.line:
            self.folder.log(done._asdict() | self.line)
        self.display.update(done.step, self.budget.share(done.step, done.seconds), done.seconds, self.line)
        self.line = {}
        if done.step == self.start.step + FORECAST_AFTER and not self.budget.is_spent(done):
            self.display.say(self.budget.forecast(done))

    def close(self, done: Progress) -> None:
        self.display.close()
        if self.budget.is_spent(done):
            final = self.folder.path / f"day{self.budget.days}.pt"
            self.display.say(f"complete after {done.step:,} steps and {show_duration(done.seconds)}: {final}")
        else:
            self.display.say(f"stopped and saved at step {done.step:,}; the same command resumes")
