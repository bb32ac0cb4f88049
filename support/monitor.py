"""Watching a run: the log's lines, the progress bar, and the figures on held-out text."""

import math
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from objectives import loss_sum, predict
from support import cli
from support.budget import Progress
from support.files import Record
from support.optimizer import Optimizer
from support.run_folder import RunFolder
from support.runtime import Runtime

Heads = dict[str, tuple[str, ...]]  # each head's prefix in the log, and its classes; none means the vocabulary
Outputs = list[tuple[Tensor, Tensor]]  # each head's logits and labels

LOG_EVERY = 100  # steps
EVAL_EVERY = 5000  # steps, beside the end of each day
EARLY_STEPS = (1, 2, 5, 10, 20, 35, 50, 75)  # get a line under the default --log-every, so that a short run has a curve
FORECAST_FROM = 3  # steps into a launch. The forecast goes by the speed between these two
FORECAST_AT = 10
PLATEAU = "a flat loss is normal for the first thousands of steps; --recipe fast skips that plateau (docs/results.md)"
BAR = "{percentage:3.0f}%|{bar}| {desc}"
SAMPLED_SEQUENCES = 64  # whose labels are counted before the first step
LOPSIDED = 0.9  # of all labels in one class; the paper's shuffle has 0.85
MAX_LOSS = 1e4  # guessing costs about 10


class Monitor:
    def __init__(self, folder: RunFolder, optimizer: Optimizer, runtime: Runtime, heads: Heads) -> None:
        self.folder = folder
        self.optimizer = optimizer
        self.runtime = runtime
        self.settings = folder.settings
        self.budget = folder.budget
        self.parts = [] if "" in heads else list(heads)  # of a sum, where every head has a prefix and a term
        self.start = self.logged = self.warmed_up = folder.saved
        self.latest = ""  # the last training line's figures, as the bar shows them
        self.bar: tqdm[Any] | None = None
        self.board = None
        if self.settings["tensorboard"]:
            from extras.tensorboard import Board

            self.board = Board(folder.path, self.start.step, writes=folder.writes)
        if self.start.step:
            cli.say(f"found step {self.start.step:,} in {folder.path}")

    def evaluation_due(self, done: Progress) -> bool:
        is_regular = done.step % (self.settings["eval_every"] or EVAL_EVERY) == 0
        ends_a_day = not self.settings["eval_every"] and bool(self.folder.new_days(done))
        return is_regular or ends_a_day or self.budget.is_spent(done)

    def step(self, done: Progress, loss: Tensor, lr: float, norm: Tensor, held_out: Record) -> None:
        """Call after every step, with each term of its loss. Only a step that gets a line waits for the GPU."""
        line = {}
        log_every = self.settings["log_every"]
        is_early = done.step in EARLY_STEPS and log_every == LOG_EVERY
        if self.budget.is_spent(done) or done.step % log_every == 0 or is_early:
            terms = self.runtime.sum(loss)
            line = {"loss": float(terms.sum()), "lr": lr, "grad_norm": float(norm)}
            weights = self.settings["loss_weights"] or [1.0 for _ in self.parts]
            for prefix, term, weight in zip(self.parts, terms.tolist(), weights, strict=False):
                line[f"{prefix}loss"] = term / weight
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
            is_fresh = not (self.start.step or self.settings["init"] or self.settings["continue_from"])
            if is_fresh and self.settings["arch"] == "bert":
                cli.say(PLATEAU)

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
        if self.board:
            self.board.add(done.step, line)
        if "val_loss" in line:
            prior = f" (class frequencies alone: {line['val_prior_loss']:.4f})" if "val_prior_loss" in line else ""
            rates = [f", {key[4:].replace('_', ' ')} {line[key]:.1%}" for key in line if key.endswith("accuracy")]
            cli.say(f"     step {done.step:,}: held-out loss {line['val_loss']:.4f}{prior}{''.join(rates)}")

    def close(self, done: Progress) -> None:
        for display in (self.bar, self.board):
            if display is not None:
                display.close()
        if self.budget.is_spent(done):
            final = self.folder.path / f"day{self.budget.days}.pt"
            cli.say(f"complete after {done.step:,} steps and {cli.show_duration(done.seconds)}: {final}")
        else:
            cli.say(f"stopped and saved at step {done.step:,}; the same command resumes")


def max_loss(heads: Heads, weights: Sequence[float]) -> float:
    """Weights that do worse than this have diverged. A squared error has no scale to go by."""
    has_numbers = any(len(classes) == 1 for classes in heads.values())
    return math.inf if has_numbers else MAX_LOSS * max(weights, default=1)


def note_lopsided_labels(objective: str, labels: Tensor, heads: Heads) -> None:
    """first_char, for one, knows only the letters a to z, and calls any other "other"."""
    if labels.is_floating_point():
        return
    by_head = labels.unbind(2) if labels.dim() == 3 else [labels]  # a sum has several
    for (prefix, classes), own in zip(heads.items(), by_head, strict=False):
        counts = own[own >= 0].bincount(minlength=len(classes))
        if not classes or len(counts) > len(classes) or not counts.any():
            continue
        share = float(counts.max() / counts.sum())
        commonest = classes[int(counts.argmax())]
        if share > (0.5 if commonest == "other" and len(classes) > 2 else LOPSIDED):
            name = prefix.removesuffix("_") or objective
            cli.note(
                f"{share:.0%} of {name}'s labels on this corpus are one class, {commonest!r}. Always saying so scores "
                "that accuracy and teaches nothing: read the recall of each class, or choose another objective"
            )


class Tally:
    """Adds up held-out figures over micro-batches and ranks: the loss, and each head's accuracy and recalls."""

    def __init__(self, heads: Heads) -> None:
        self.heads = heads
        self.loss = torch.zeros(())
        self.sequences = 0
        self.head_losses = {prefix: torch.zeros((), dtype=torch.float64) for prefix in heads}
        # For each class, the tokens that were predicted rightly, and all. The whole vocabulary counts as one class.
        self.counts = {prefix: torch.zeros(2, len(heads[prefix]) or 1, dtype=torch.int64) for prefix in heads}

    def add(self, loss: Tensor, outputs: Outputs, sequences: int) -> None:
        self.loss += loss.cpu()
        self.sequences += sequences
        for (prefix, classes), (logits, labels) in zip(self.heads.items(), outputs, strict=True):
            if prefix:  # a second head also reports its own, unweighted loss
                self.head_losses[prefix] += loss_sum(logits, labels, is_number=len(classes) == 1).cpu()
            for counts, counted in zip(self.counts[prefix], [labels[predict(logits) == labels], labels], strict=True):
                counts += counted.cpu().bincount(minlength=len(classes)) if len(classes) > 1 else len(counted)

    def figures(self, runtime: Runtime) -> Record:
        """Call on every rank."""
        figures: Record = {"val_loss": float(runtime.sum(self.loss))}
        for prefix, classes in self.heads.items():
            hits, counts = runtime.sum(self.counts[prefix])
            scored = counts.sum().clamp(min=1)
            if len(classes) != 1:  # a number has no accuracy
                figures[f"val_{prefix}accuracy"] = float(hits.sum() / scored)
            if prefix:
                figures[f"val_{prefix}loss"] = float(runtime.sum(self.head_losses[prefix]) / scored)
            if len(classes) > 1:
                figures[f"val_{prefix}recall"] = [None if math.isnan(one) else one for one in (hits / counts).tolist()]
                figures[f"val_{prefix}prior_loss"] = float(torch.special.entr(counts / scored).sum())  # the entropy
        return figures | {"val_rows": int(runtime.sum(torch.tensor(self.sequences)))}
