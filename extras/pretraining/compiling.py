"""--compile: the network with its loss, for a few fixed shapes, and on a GPU as CUDA graphs.

All compiling is done before the clock starts, and the result must match the plain step or it is not used. The rare
micro-batch that fits none of the shapes takes the plain step too.
"""

import contextlib
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from extras.pretraining.shapes import Shape, filled, shape_of
from support import cli, feed
from support.runtime import Runtime, is_close
from train import MicroBatch, Step

Build = Callable[[int, float], Step]  # from a step and the share of the budget that is spent

SAMPLE_STEPS = 100  # the run's first, whatever step it resumes at, so that the shapes stay the same
TOLERANCE = {"fp32": 0.01, "bf16": 0.1, "fp16": 0.1}  # of the loss and of the whole gradient
LOSS_SCALE = 1024  # keeps fp16 gradients from rounding to 0
MOST_SHAPES = 3
SMALLEST_GAIN = 0.04  # a shape must be this much smaller than the next to repay compiling it


class Static(NamedTuple):
    """A micro-batch that was filled up to a shape that is compiled."""

    micro: MicroBatch


class Compiled(nn.Module):
    def __init__(self, plain: nn.Module, graphs: bool) -> None:
        super().__init__()
        self.plain = plain
        self.graphs = graphs
        self.is_first_pass = False
        mode = "reduce-overhead" if graphs else None
        self.static = torch.compile(plain.forward, fullgraph=True, dynamic=False, mode=mode)

    def forward(self, micro: MicroBatch | Static) -> Tensor:
        if self.graphs:
            self.rescue_gradients()
            torch.compiler.cudagraph_mark_step_begin()
        return self.static(micro.micro) if isinstance(micro, Static) else self.plain(micro)

    def rescue_gradients(self) -> None:
        """A step's first backward pass leaves them in a graph's own memory, which the next replay writes over."""
        if next(self.parameters()).grad is None:
            self.is_first_pass = True
        elif self.is_first_pass:
            self.is_first_pass = False
            for parameter in self.parameters():
                if parameter.grad is not None:
                    parameter.grad = parameter.grad.clone()


def compile_step(plain: nn.Module, build: Build, runtime: Runtime) -> tuple[nn.Module, Build]:
    """What to use in place of `plain` and `build`: themselves, with a note, if compiling fails."""
    steps = [build(number, number / SAMPLE_STEPS) for number in range(SAMPLE_STEPS)]
    sample = [micro for step in steps for micro in step.micro_batches]
    shapes = choose_shapes(sample)
    examples = [(shape, next(micro for micro in sample if shape.holds(shape_of(micro)))) for shape in shapes]

    start = time.monotonic()
    cli.note(f"compiling {len(shapes)} shape(s), which may take minutes and is not counted as training")
    torch.compiler.reset()
    torch._dynamo.config.optimize_ddp = False  # it would compile anew, and in pieces, once DDP is around it
    compiled = Compiled(plain, graphs=runtime.device.type == "cuda")
    try:
        with no_zero_matrices(plain):
            fault = find_fault(compiled, examples, steps[0].n_scored, runtime)
    except Exception as error:  # compilers fail in many ways, as when the machine has none
        fault = cli.first_line(error)
    plain.train()
    plain.zero_grad()
    if fault:
        torch.compiler.reset()
        cli.note(f"--compile failed its check ({fault}), so the run goes on without it", every_rank=True)
        return plain, build
    cli.note(f"compiled and checked in {cli.show_duration(time.monotonic() - start)}")

    def build_static(number: int, progress: float) -> Step:
        step = build(number, progress)
        filled_up: list[Any] = [as_static(micro, shapes) for micro in step.micro_batches]
        return step._replace(micro_batches=filled_up)

    return compiled, build_static


def as_static(micro: MicroBatch, shapes: Sequence[Shape]) -> MicroBatch | Static:
    for shape in shapes:
        if shape.holds(shape_of(micro)):
            return Static(filled(micro, shape))
    return micro


@contextlib.contextmanager
def no_zero_matrices(network: nn.Module) -> Iterator[None]:
    """The fast recipe starts with some. They stop the gradient of all below them, and so would hide a fault there."""
    zeros = [weight.data for weight in network.parameters() if weight.ndim == 2 and not weight.any()]
    rng = torch.Generator().manual_seed(0)
    for weight in zeros:
        weight.copy_(torch.randn(weight.shape, generator=rng) / weight.size(1) ** 0.5)
    try:
        yield
    finally:
        for weight in zeros:
            weight.zero_()


def find_fault(
    compiled: Compiled, examples: Sequence[tuple[Shape, MicroBatch]], counts: Tensor, runtime: Runtime
) -> str | None:
    """Run every shape. Compiled dropout draws other numbers, so with dropout one shape is compared without it."""
    has_dropout = any(isinstance(module, nn.Dropout) and module.p for module in compiled.modules())
    compiled.train(not has_dropout)
    for shape, micro in examples[:1] if has_dropout else examples:
        expected = loss_and_gradient(compiled.plain, micro, counts, runtime)
        found = loss_and_gradient(compiled, as_static(micro, [shape]), counts, runtime)
        for name, ours, plain in zip(("loss", "gradient"), found, expected, strict=True):
            if not is_close(ours, plain, TOLERANCE[runtime.precision]):
                return f"its {name} differs from the plain step's"
    compiled.train()
    for shape, micro in examples if has_dropout else []:
        _, gradient = loss_and_gradient(compiled, as_static(micro, [shape]), counts, runtime)
        if not gradient.isfinite().all():
            return "its gradient is not finite"
    return None


def loss_and_gradient(
    loss_of: nn.Module, micro: MicroBatch | Static, counts: Tensor, runtime: Runtime
) -> tuple[Tensor, Tensor]:
    """On a GPU, summed over three passes: a CUDA graph is warmed up, then recorded, and then replayed."""
    loss_of.zero_grad()
    total = torch.zeros((), device=runtime.device)
    for _ in range(3 if runtime.device.type == "cuda" else 1):
        with runtime.autocast():
            loss = (loss_of(feed.deliver(micro, runtime)) / runtime.send(counts)).sum()
        (LOSS_SCALE * loss).backward()
        total += loss.detach()
    gradients = [parameter.grad.flatten() for parameter in loss_of.parameters() if parameter.grad is not None]
    return total, torch.cat(gradients)


# The shapes.


def choose_shapes(sample: Sequence[MicroBatch]) -> list[Shape]:
    """Shapes that hold the sample's micro-batches, from the smallest up and evenly spaced in their number of tokens."""
    seen = [shape_of(micro) for micro in sample]
    totals = [next(iter(shape.tokens.values())) for shape in seen]
    spacing = max((max(totals) - min(totals) + 1) / MOST_SHAPES, SMALLEST_GAIN * max(totals))
    bands: dict[int, list[Shape]] = {}
    for shape, total in zip(seen, totals, strict=True):
        bands.setdefault(int((max(totals) - total) / spacing), []).append(shape)
    width = max(shape.width for shape in seen)
    return [holding(bands[number], width, spacing) for number in sorted(bands, reverse=True)]


def holding(band: Sequence[Shape], width: int, spacing: float) -> Shape:
    """A shape for all in the band, with filler sequences enough for anything down to the shape below it."""
    sequences = max(shape.sequences for shape in band) + math.ceil(spacing / width)
    while True:
        sequences += 1
        # Each filler sequence needs a token.
        tokens = {
            name: with_room(max(own.tokens[name] + sequences - own.sequences for own in band))
            for name in band[0].tokens
        }
        scored = {name: with_room(max(own.scored[name] for own in band)) for name in band[0].scored}
        shape = Shape(sequences, width, tokens, scored)
        if all(shape.holds(own) for own in band):
            return shape


def with_room(count: int) -> int:
    """A hundredth more, for what the sample did not show, rounded up to a multiple of 16."""
    return 16 * math.ceil((1.01 * count + 1) / 16)
