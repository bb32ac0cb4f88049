"""Watching a run: the log's lines, the progress bar, and the figures on held-out text."""

import math
import sys
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from model import Network
from objectives import predict
from support import cli
from support.budget import Progress
from support.files import Record
from support.optimizer import Optimizer
from support.run_folder import RunFolder
from support.runtime import Runtime

LOG_EVERY = 100  # steps
EVAL_EVERY = 5000  # steps, beside the end of each day
EARLY_STEPS = (1, 2, 5, 10, 20, 35, 50, 75)  # get a line under the default --log-every, so that a short run has a curve
FORECAST_FROM = 3  # steps into a launch. The forecast goes by the speed between these two
FORECAST_AT = 10
PLATEAU = "a flat loss is normal for the first thousands of steps; --recipe fast skips that plateau (docs/results.md)"
BAR = "{percentage:3.0f}%|{bar}| {desc}"
SAMPLED_SEQUENCES = 64  # whose labels are counted before the first step
LOPSIDED = 0.9  # of all labels in one class; the paper's shuffle has 0.85


class Monitor:
    def __init__(self, folder: RunFolder, optimizer: Optimizer) -> None:
        self.folder = folder
        self.optimizer = optimizer
        self.runtime = folder.runtime
        self.settings = folder.settings
        self.budget = folder.budget
        self.start = self.logged = self.warmed_up = folder.saved
        self.has_plateau = not self.start.step  # as BERT has, from random weights
        self.latest = ""  # the last training line's figures, as the bar shows them
        self.bar: tqdm[Any] | None = None
        if self.start.step:
            cli.say(f"found step {self.start.step:,} in {folder.path}")

    def evaluation_due(self, done: Progress) -> bool:
        is_regular = done.step % (self.settings["eval_every"] or EVAL_EVERY) == 0
        ends_a_day = not self.settings["eval_every"] and bool(self.folder.new_days(done))
        return is_regular or ends_a_day or self.budget.is_spent(done)

    def step(self, done: Progress, loss: Tensor, lr: float, norm: Tensor, held_out: Record) -> None:
        """Call after every step, with this rank's share of its loss. Only a step that gets a line waits for the GPU."""
        line = {}
        log_every = self.settings["log_every"]
        is_early = done.step in EARLY_STEPS and log_every == LOG_EVERY
        if self.budget.is_spent(done) or done.step % log_every == 0 or is_early:
            line = self.losses(loss) | {"lr": lr, "grad_norm": float(norm)}
            seconds = max(done.seconds - self.logged.seconds, 1e-9)
            line["tokens_per_second"] = (done.tokens - self.logged.tokens) / seconds
            line["skipped_steps"] = int(self.optimizer.skipped)
            self.logged = done
        self.optimizer.watch()
        if self.runtime.rank == 0:
            self.show_progress(done, line)
        if line or held_out:
            self.write(done, line | held_out)
        taken = done.step - self.start.step
        if taken == FORECAST_FROM:
            self.warmed_up = done
        if taken == FORECAST_AT and not self.budget.is_spent(done):
            cli.say(self.budget.forecast(self.warmed_up, done))
            if self.has_plateau:
                cli.say(PLATEAU)

    def losses(self, loss: Tensor) -> Record:
        return {"loss": float(self.runtime.sum(loss))}

    def show_progress(self, done: Progress, line: Record) -> None:
        """A bar on a terminal, and plain lines elsewhere. The step's `line` may be empty."""
        share = self.budget.share(done.step, done.seconds)
        if "loss" in line:
            self.latest = f"loss {line['loss']:.4f}, {line['tokens_per_second']:,.0f} tokens/s, "
        status = f"step {done.step:,}: {self.latest}{cli.show_duration(done.seconds * (1 - share) / share)} left"
        if sys.stderr.isatty():
            if self.bar is None:
                self.bar = tqdm(total=1.0, bar_format=BAR, dynamic_ncols=True, miniters=0)
            self.bar.set_description_str(status, refresh=False)
            self.bar.update(share - self.bar.n)
        elif "loss" in line:
            cli.say(f"{share:4.0%} {status}")

    def write(self, done: Progress, line: Record) -> None:
        if self.runtime.rank == 0:
            self.folder.log(done._asdict() | line)
        if "val_loss" in line:
            prior = f" (class frequencies alone: {line['val_prior_loss']:.4f})" if "val_prior_loss" in line else ""
            scores = [f", {key[4:].replace('_', ' ')} {line[key]:.1%}" for key in line if key.endswith("accuracy")]
            cli.say(f"     step {done.step:,}: held-out loss {line['val_loss']:.4f}{prior}{''.join(scores)}")

    def close(self, done: Progress) -> None:
        if self.bar is not None:
            self.bar.close()
        if self.budget.is_spent(done):
            final = self.folder.path / f"day{self.budget.days}.pt"
            cli.say(f"complete after {done.step:,} steps and {cli.show_duration(done.seconds)}: {final}")
        else:
            cli.say(f"stopped and saved at step {done.step:,}; the same command resumes")


def announce(objective: str, network: Network, sequences: int, runtime: Runtime) -> None:
    parameters = sum(weight.numel() for weight in network.parameters())
    cli.say(f"{objective}, {parameters:,} parameters, {sequences:,} sequences, on {runtime.hardware()}")
    cli.say(f"the encoder is in {type(network.encoder).__module__.replace('.', '/')}.py")


def sampled(sequences: int) -> range:
    """The numbers of a few of so many sequences, from all over the corpus."""
    return range(0, sequences, math.ceil(sequences / SAMPLED_SEQUENCES))


def note_lopsided_labels(objective: str, labels: Tensor, classes: tuple[str, ...]) -> None:
    """first_char, for one, knows only the letters a to z, and calls any other "other"."""
    counts = labels[labels >= 0].bincount(minlength=len(classes))
    if not classes or len(counts) > len(classes) or not counts.any():
        return
    share = float(counts.max() / counts.sum())
    commonest = classes[int(counts.argmax())]
    if share > (0.5 if commonest == "other" and len(classes) > 2 else LOPSIDED):
        cli.note(
            f"{share:.0%} of {objective}'s labels on this corpus are one class, {commonest!r}. Always saying so scores "
            "that accuracy and teaches nothing: read the recall of each class, or choose another objective"
        )


class Tally:
    """Adds up held-out figures over micro-batches and ranks: the loss, the accuracy and each class's recall."""

    def __init__(self, classes: tuple[str, ...]) -> None:
        self.classes = len(classes) or 1  # the whole vocabulary counts as one
        self.loss = torch.zeros(())
        self.sequences = 0
        self.hits, self.counts = torch.zeros(2, self.classes, dtype=torch.int64)  # of each class's tokens

    def add(self, loss: Tensor, logits: Tensor, labels: Tensor, sequences: int) -> None:
        self.loss += loss.cpu()
        self.sequences += sequences
        self.hits += self.by_class(labels[predict(logits) == labels])
        self.counts += self.by_class(labels)

    def by_class(self, labels: Tensor) -> Tensor | int:
        return labels.cpu().bincount(minlength=self.classes) if self.classes > 1 else len(labels)

    def figures(self, runtime: Runtime) -> Record:
        """Call on every rank."""
        hits, counts = runtime.sum(self.hits), runtime.sum(self.counts)
        scored = counts.sum().clamp(min=1)
        figures: Record = {"val_loss": float(runtime.sum(self.loss)), "val_accuracy": float(hits.sum() / scored)}
        if self.classes > 1:
            figures["val_recall"] = [None if math.isnan(one) else one for one in (hits / counts).tolist()]
            figures["val_prior_loss"] = float(torch.special.entr(counts / scored).sum())  # the entropy
        return figures | {"val_rows": int(runtime.sum(torch.tensor(self.sequences)))}
