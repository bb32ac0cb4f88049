"""What train.py's loop needs of a system: its steps, its loss, its held-out figures and its lines of the log."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Generator, Tensor, nn

import train
from data import Rows
from extras.objectives.base import PaperSystem, System
from extras.pretraining import lengths, shapes
from extras.pretraining.settings import Settings
from model import Network
from objectives import loss_sum
from support import feed, monitor
from support.budget import Progress
from support.cli import UserError
from support.files import Record
from support.optimizer import Optimizer
from support.run_folder import RunFolder
from support.runtime import Runtime, seed_of


@dataclass(frozen=True)
class Setup:
    settings: Settings
    system: System
    network: Network
    sequences: Rows  # to train on
    held_out: train.Batch
    folder: RunFolder
    peak_lr: float
    short: Rows | None = None  # the same text, for the --short-steps
    seen: int = 0  # sequences, by the runs that it continues


def build_step(
    system: System, full: Rows, seen: int, runtime: Runtime, step: int, progress: float, short: Rows | None = None
) -> train.Step:
    """With train.build_step's draws, and a count for each term. `progress` is the share of the budget that is spent."""
    settings = system.settings
    sequences, count = lengths.of_step(settings, full, short, step, progress)
    numbers = sequences.for_step(step, count, settings.seed, seen)
    rng = Generator().manual_seed(seed_of(settings.seed, "corruption", step))
    batch = system.batch(sequences, numbers, rng, progress)
    counts = torch.tensor(system.counts(batch)).squeeze()
    epoch = (seen + (step + 1) * settings.batch_size) / len(full)
    micros = micro_batches(system, batch, runtime)
    plans_each_shape = runtime.device.type == "cpu" and runtime.precision == "bf16"
    if plans_each_shape and settings.recipe == "fast" and not settings.compile:
        micros = [shapes.rounded(micro) for micro in micros]
    return train.Step(micros, counts, int(batch.mask.sum()), epoch)


def micro_batches(system: System, batch: train.Batch, runtime: Runtime) -> list[Any]:
    settings = system.settings
    dealt = train.deal(batch, settings, runtime)
    if dealt and not settings.micro_batch_size and (settings.recipe == "fast" or settings.short_steps):
        dealt = by_tokens(torch.cat(dealt), batch.mask.sum(1), runtime)
    if settings.compile:  # dealt out again, so that micro-batches are alike and a few shapes hold them all
        dealt = [torch.cat(dealt)[number :: len(dealt)] for number in range(len(dealt))]
    return [system.pack(train.take(batch, chosen)) for chosen in dealt]


def by_tokens(mine: Tensor, sequence_lengths: Tensor, runtime: Runtime) -> list[Tensor]:
    """A rank's sequences as micro-batches of about the paper's tokens. By their number, short ones would make many."""
    totals = sequence_lengths[mine].cumsum(0)
    usual = 32 * 512 if runtime.device.type == "cuda" else 4096
    count = max(1, round(int(totals[-1]) / usual))
    places = (totals - 1) * count // totals[-1]
    return [mine[places == place] for place in places.unique()]


class Loss(nn.Module):
    """The network together with its loss. This is what DDP wraps, and what is compiled."""

    def __init__(self, network: Network, system: System) -> None:
        super().__init__()
        self.network = network
        self.system = system

    def forward(self, micro: Any) -> Tensor:
        sums, _ = self.system.loss_sums(self.network, micro)
        return torch.stack(sums)  # (terms,)


class Terms:
    """train.py's `own_loss` for a Loss. It adds up each term's mean over a step's micro-batches, for the log."""

    def __init__(self) -> None:
        self.means: list[Tensor] = []

    def __call__(self, loss_of: nn.Module, micro: Any, counts: Tensor) -> Tensor:
        means = loss_of(micro) / counts
        self.means.append(means.detach())
        return means.sum()


def evaluation_of(system: System, network: Network) -> Callable[[train.Batch, Runtime], Record]:
    if isinstance(system, PaperSystem):
        return partial(train.evaluate, system.settings, network)
    return partial(evaluate, system, network)


@torch.no_grad()
def evaluate(system: System, network: Network, held_out: train.Batch, runtime: Runtime) -> Record:
    """As train.evaluate. A head with a prefix reports its own, unweighted loss beside that of the whole."""
    network.eval()
    counts = torch.tensor(system.counts(held_out))
    whole = torch.zeros(())
    tallies = {prefix: monitor.Tally(classes) for prefix, classes in system.heads.items()}
    for micro in micro_batches(system, held_out, runtime):
        with runtime.autocast():
            sums, outputs = system.loss_sums(network, feed.deliver(micro, runtime))
        whole += (torch.stack(sums).cpu() / counts).sum()
        for (prefix, classes), (logits, labels) in zip(system.heads.items(), outputs, strict=True):
            own_sum = loss_sum(logits, labels, is_number=len(classes) == 1) if prefix else torch.zeros(())
            tallies[prefix].add(own_sum, logits, labels, len(micro.ids))
    network.train()

    figures: Record = {}
    for prefix, tally in tallies.items():
        own = tally.figures(runtime)
        own["val_loss"] /= max(1, int(runtime.sum(tally.counts).sum()))
        figures["val_rows"] = own.pop("val_rows")
        if len(system.heads[prefix]) == 1:  # a number has no accuracy
            del own["val_accuracy"]
        figures |= {name.replace("val_", f"val_{prefix}"): value for name, value in own.items()}
    return figures | {"val_loss": float(runtime.sum(whole))}


class Monitor(monitor.Monitor):
    """It also logs each part of a sum, and writes to TensorBoard."""

    def __init__(self, run: Setup, optimizer: Optimizer) -> None:
        super().__init__(run.folder, optimizer)
        settings = run.settings
        self.has_plateau &= settings.arch == "bert" and not (settings.init or settings.continue_from)
        self.terms = Terms()
        self.done = self.start  # as of the latest step, for a corruption rate that moves with the clock
        parts = [] if "" in run.system.heads else list(run.system.heads)  # in a sum, every head has a prefix
        self.weights = dict(zip(parts, settings.loss_weights or [1.0 for _ in parts], strict=False))
        self.board = None
        if settings.tensorboard:
            try:
                from torch.utils.tensorboard import SummaryWriter
            except ImportError:
                raise UserError("--tensorboard needs an extra: pip install tensorboard") from None
            if run.folder.writes:
                self.board = SummaryWriter(str(run.folder.path / "tensorboard"), purge_step=self.start.step + 1)

    def step(self, done: Progress, loss: Tensor, lr: float, norm: Tensor, held_out: Record) -> None:
        super().step(done, loss, lr, norm, held_out)
        self.terms.means.clear()
        self.done = done

    def losses(self, loss: Tensor) -> Record:
        line = super().losses(loss)
        if self.weights and self.terms.means:
            means = self.runtime.sum(torch.stack(self.terms.means).sum(0)).tolist()
            for (prefix, weight), mean in zip(self.weights.items(), means, strict=False):
                line[f"{prefix}loss"] = mean / weight
        return line

    def write(self, done: Progress, line: Record) -> None:
        super().write(done, line)
        for name, value in line.items():
            if self.board and isinstance(value, int | float):
                self.board.add_scalar(name, value, done.step)

    def close(self, done: Progress) -> None:
        if self.board:
            self.board.close()
        super().close(done)
