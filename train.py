"""Pretrain an encoder: torchrun --nproc_per_node 2 train.py --objective shuffle_random --size small

The recipe is the paper's (section 3 and Table 2). The file follows one step from rows to update, and then the run.

- A step's rows and their corruption depend on the seed and the step alone, and its dropout on those and the rank.
  So there is no random state to save, and a resumed run equals an unbroken one.
- Every rank corrupts the whole batch and takes its share, which gives it the loss's divisor with no communication.
  Other processes do that ahead of the step, so the time that an objective is given goes to its network.
- A run has a time limit and a step limit. The learning rate and the day files follow whichever is further along.
"""

import contextlib
import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Generator, Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from extras.muon import Muon
from model import Encoder, MaskedLM, TokenClassifier
from objectives import OBJECTIVES, Objective, loss_sum
from support import cli, feed
from support.optimizer import Optimizer
from support.pretraining.budget import Budget, Progress
from support.pretraining.clock import running_clock
from support.pretraining.compiling import Build, compile_step
from support.pretraining.launch import launched
from support.pretraining.monitor import Monitor
from support.pretraining.run import MicroBatch, Run, Step
from support.pretraining.run_folder import RunFolder
from support.pretraining.settings import Settings
from support.pretraining.tally import Tally
from support.runtime import Runtime, seed_of
from support.seams.task import Inputs, Outputs, Task

__all__ = ["Settings", "main"]


# The paper's Table 2. Its dropout of 0.1 is in model.Config, and its sequence length of 512 in data.py.

ADAM_BETAS = (0.9, 0.999)
ADAM_EPSILON = 1e-8
WEIGHT_DECAY = 0.01
WARM_UP_STEPS = 10_000
WARM_UP_SHARE = 0.06  # ours: warm-up ends here in a run too short for the paper's
MAX_GRADIENT_NORM = 1.0  # from the authors' code


def paper_settings(objective: Objective, size: str) -> dict[str, Any]:
    """What holds unless a flag says otherwise."""
    return {
        "day_length": 24 * 3600.0,  # and a run has five days
        "epochs": 15 if size == "small" else 10,
        "batch_size": 32 if size == "base" else 64,  # over both of the paper's GPUs
        "lr": objective.lr_base if size == "base" else objective.lr,
    }


# From rows to a loss.


class PaperTask(Task):
    """One of objectives.OBJECTIVES: a corruption, a head, and a loss on the tokens that it labels."""

    @property
    def objective(self) -> Objective:
        return OBJECTIVES[self.settings.objective]

    @property
    def heads(self) -> dict[str, tuple[str, ...]]:
        return {"": self.objective.classes}

    def corrupt(self, ids: Tensor, rng: Generator) -> tuple[Tensor, Tensor]:
        if self.rate is None:
            return self.objective.corrupt(ids, self.vocab, rng)
        return self.objective.corrupt(ids, self.vocab, rng, self.rate)

    def network(self, encoder: Encoder) -> nn.Module:
        if self.objective.classes:
            return TokenClassifier(encoder, self.objective.outputs)
        return MaskedLM(encoder)

    def loss_sums(self, network: nn.Module, inputs: Inputs) -> tuple[list[Tensor], Outputs]:
        """A sum for each term of the loss, with what was predicted. These objectives have one term."""
        logits = network(inputs.ids, inputs.rows, scored=inputs.scored.tokens)  # (scored tokens, outputs)
        labels = inputs.scored.labels
        return [loss_sum(logits, labels)], [(logits, labels)]


def build_step(run: Run, runtime: Runtime, step: int, progress: float = 0.0) -> Step:
    """Draw a step's rows and corrupt them. `progress` is the share of the budget that is spent."""
    settings = run.settings
    numbers = run.rows.for_step(step, settings.batch_size, settings.seed, run.rows_seen)
    rng = Generator().manual_seed(seed_of(settings.seed, "corruption", step))
    run.task.move_rate(progress)  # towards --final-rate, if there is one
    batch = run.task.batch(run.rows, numbers, rng)  # those rows, padded and put through `corrupt`
    epoch = (run.rows_seen + (step + 1) * settings.batch_size) / len(run.rows)
    return Step(micro_batches(run, batch, runtime), int(batch.mask.sum()), epoch)


def micro_batches(run: Run, batch: Any, runtime: Runtime) -> list[MicroBatch]:
    """This rank's share of the rows. Dealing them out by length evens the ranks' work and keeps padding short."""
    lengths = batch.mask.sum(1)
    mine = lengths.argsort(descending=True, stable=True)[runtime.rank :: runtime.ranks]
    size = run.settings.micro_batch_size
    if not size:
        size = 32 if runtime.device.type == "cuda" else max(1, 4096 // run.settings.seq_len)
    count = math.ceil(len(mine) / size)
    scored_tokens = torch.tensor(run.task.counts(batch))  # over all ranks
    parts = []
    for number in range(count):
        if run.settings.compile:  # dealt out again, so that they are alike and a few shapes hold them all
            rows = mine[number::count]
        else:
            rows = mine[number * size : (number + 1) * size]
        longest = lengths[rows[0]]
        part = type(batch)(*(field[rows, :longest] for field in batch))
        inputs = run.task.pack(part, batch)  # with the places of its real and of its scored tokens
        parts.append(MicroBatch(inputs, scored_tokens, len(rows)))
    return parts


def share_of_mean(sums: list[Tensor], part: MicroBatch) -> Tensor:
    """The 1 / N of equations 1 and 2. N is the whole batch's, so the shares of all micro-batches add up to its mean."""
    return torch.stack(sums) / part.counts  # (terms,)


class Loss(nn.Module):
    """The network together with its loss. This is what DDP wraps and what --compile compiles."""

    def __init__(self, network: nn.Module, task: Task) -> None:
        super().__init__()
        self.network = network
        self.task = task

    def forward(self, part: MicroBatch) -> Tensor:
        sums, _ = self.task.loss_sums(self.network, part.inputs)
        return share_of_mean(sums, part)


# From the loss to an update.


def optimizer_for(network: nn.Module, recipe: str, runtime: Runtime) -> Optimizer:
    """AdamW, with no weight decay on biases and norms. Under --recipe fast, Muon takes over the layers' matrices."""
    groups: list[dict[str, Any]] = [
        {"params": [weight for weight in network.parameters() if weight.ndim >= 2]},
        {"params": [weight for weight in network.parameters() if weight.ndim < 2], "weight_decay": 0.0},
    ]
    fused = runtime.device.type != "mps"
    adam = torch.optim.AdamW(groups, betas=ADAM_BETAS, eps=ADAM_EPSILON, weight_decay=WEIGHT_DECAY, fused=fused)
    if recipe == "fast":
        return Muon(network, adam, runtime.precision)
    return Optimizer(network, adam, runtime.precision)


def schedule(done: Progress, budget: Budget) -> float:
    """The share of the peak learning rate for the next step: a line up to 1, then a line down to 0."""
    rising_by_steps = (done.step + 1) / WARM_UP_STEPS
    rising_by_share = budget.share(done.step + 1, done.seconds) / WARM_UP_SHARE
    rising = max(rising_by_steps, rising_by_share)

    spent = budget.share(done.step, done.seconds)
    peak_at = min(WARM_UP_SHARE, spent * WARM_UP_STEPS / max(done.step, 1))  # as a share of the run
    falling = (1 - spent) / (1 - peak_at)
    return min(1.0, rising, falling)


def train_step(
    loss_of: nn.Module, optimizer: Optimizer, parts: Sequence[MicroBatch], lr: float, runtime: Runtime
) -> tuple[Tensor, Tensor]:
    """One update. Returns this rank's share of each term's mean loss, and the gradient's norm."""
    total = torch.zeros(len(parts[0].counts), device=runtime.device)
    for part in parts:
        with contextlib.ExitStack() as context:
            if isinstance(loss_of, DistributedDataParallel) and part is not parts[-1]:
                context.enter_context(loss_of.no_sync())  # gradients cross ranks once, with the last micro-batch
            with runtime.autocast():  # torch.autocast in bf16 or fp16; nothing in fp32
                loss = loss_of(part)
            optimizer.backward(loss.sum() * runtime.ranks)  # DDP averages over ranks, where we want the sum
        total += loss.detach()
    norm = optimizer.step(lr, MAX_GRADIENT_NORM)  # clip, update and clear the gradients
    return total, norm


# The run.


@torch.no_grad()
def evaluate(run: Run, runtime: Runtime) -> dict[str, Any]:
    """The loss and the accuracy on held-out rows, whose corruption never changes."""
    run.network.eval()
    tally = Tally(run.task.heads)
    for part in micro_batches(run, run.held_out, runtime):
        part = feed.deliver(part, runtime)
        with runtime.autocast():
            sums, outputs = run.task.loss_sums(run.network, part.inputs)
        tally.add(share_of_mean(sums, part).sum(), outputs, part.rows)
    run.network.train()
    return tally.figures(runtime)


def pretrain(run: Run, folder: RunFolder, runtime: Runtime) -> None:
    settings = run.settings
    budget = run.budget
    network = run.network.to(runtime.device)
    optimizer = optimizer_for(network, settings.recipe, runtime)
    done = folder.resume(optimizer)  # steps, tokens and seconds so far
    monitor = Monitor(folder, optimizer, runtime, done)

    loss_of: nn.Module = Loss(network, run.task)
    build: Build = functools.partial(build_step, run, runtime)
    if settings.compile and not budget.is_spent(done):
        loss_of, build = compile_step(loss_of, build, runtime)
    if runtime.ranks > 1:
        loss_of = DistributedDataParallel(loss_of, gradient_as_bucket_view=True)  # no device_ids: we move the inputs

    with (
        running_clock(runtime, done.seconds, settings.exit_after) as clock,
        feed.steps(build, budget.steps_from(done, clock), runtime) as batches,
    ):
        while not budget.is_spent(done) and not clock.stop:
            batch = next(batches)
            lr = run.peak_lr * schedule(done, budget)
            torch.manual_seed(seed_of(settings.seed, "dropout", done.step, runtime.rank))
            loss, norm = train_step(loss_of, optimizer, batch.parts, lr, runtime)
            done = done.after(batch, clock.tick())

            monitor.log(done, loss, lr, norm)
            if monitor.evaluation_due(done):
                with clock.paused():
                    monitor.log_held_out(done, evaluate(run, runtime))
            if folder.save_due(done) or clock.stop:
                with clock.paused():
                    folder.save(optimizer, done, clock.stop)
    monitor.close(done)


def main(argv: Sequence[str] | None = None) -> None:
    flags = cli.parse(Settings, __doc__, argv)
    with launched(flags, paper_settings, PaperTask) as (run, folder, runtime):
        pretrain(run, folder, runtime)


if __name__ == "__main__":
    cli.run(main, memory_advice="lower --micro-batch-size, which does not change the result")
