"""--compile: the network with its loss, for a few fixed shapes, and on a GPU as CUDA graphs.

All compiling is done before the clock starts, and the result must match the plain step or it is not used. The rare
micro-batch that fits none of the shapes takes the plain step too.
"""

import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from support.cli import first_line, note, show_duration
from support.feed import deliver
from support.flash import is_close
from support.pretraining.own_loss import PaddedRows
from support.pretraining.run import MicroBatch, Step
from support.pretraining.shapes import Shape, choose_shapes, filled, shape_of
from support.runtime import Runtime

Build = Callable[[int, float], Step]  # from a step and the share of the budget that is spent

SAMPLE_STEPS = 100  # the run's first, whatever step it resumes at, so that the shapes stay the same
TOLERANCE = {"fp32": 0.01, "bf16": 0.1, "fp16": 0.1}  # of the loss and of the whole gradient
LOSS_SCALE = 1024  # keeps fp16 gradients from rounding to 0


class Compiled(nn.Module):
    def __init__(self, plain: nn.Module, graphs: bool) -> None:
        super().__init__()
        self.plain = plain
        self.graphs = graphs
        self.is_first_pass = False
        mode = "reduce-overhead" if graphs else None
        self.static = torch.compile(plain.forward, fullgraph=True, dynamic=False, mode=mode)

    def forward(self, part: MicroBatch) -> Tensor:
        if self.graphs:
            self.rescue_gradients()
            torch.compiler.cudagraph_mark_step_begin()
        return self.static(part) if part.is_static else self.plain(part)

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
    if isinstance(build(0, 0.0).parts[0].inputs, PaddedRows):
        note("--compile is left out: this objective has a `loss` of its own, whose shapes change with every step")
        return plain, build
    sample = [part for step in range(SAMPLE_STEPS) for part in build(step, step / SAMPLE_STEPS).parts]
    shapes = choose_shapes([part.inputs for part in sample])
    examples = [(shape, next(part for part in sample if shape.holds(shape_of(part.inputs)))) for shape in shapes]

    start = time.monotonic()
    if runtime.rank == 0:
        note(f"compiling {len(shapes)} shape(s), which may take minutes and is not counted as training")
    torch.compiler.reset()
    torch._dynamo.config.optimize_ddp = False  # it would compile anew, and in pieces, once DDP is around it
    compiled = Compiled(plain, graphs=runtime.device.type == "cuda")
    try:
        fault = find_fault(compiled, examples, runtime)
    except Exception as error:  # compilers fail in many ways, as when the machine has none
        fault = first_line(error)
    plain.train()
    plain.zero_grad()
    if fault:
        torch.compiler.reset()
        note(f"--compile failed its check ({fault}), so the run goes on without it")
        return plain, build
    if runtime.rank == 0:
        note(f"compiled and checked in {show_duration(time.monotonic() - start)}")

    def build_static(number: int, progress: float) -> Step:
        step = build(number, progress)
        return step._replace(parts=[as_static(part, shapes) for part in step.parts])

    return compiled, build_static


def as_static(part: MicroBatch, shapes: Sequence[Shape]) -> MicroBatch:
    for shape in shapes:
        if shape.holds(shape_of(part.inputs)):
            return part._replace(inputs=filled(part.inputs, shape), is_static=True)
    return part


def find_fault(compiled: Compiled, examples: Sequence[tuple[Shape, MicroBatch]], runtime: Runtime) -> str | None:
    """Run every shape. Compiled dropout draws other numbers, so with dropout one shape is compared without it."""
    has_dropout = any(isinstance(module, nn.Dropout) and module.p for module in compiled.modules())
    compiled.train(not has_dropout)
    for shape, part in examples[:1] if has_dropout else examples:
        expected = loss_and_gradient(compiled.plain, part, runtime)
        found = loss_and_gradient(compiled, as_static(part, [shape]), runtime)
        for name, ours, plain in zip(("loss", "gradient"), found, expected, strict=True):
            if not is_close(ours, plain, TOLERANCE[runtime.precision]):
                return f"its {name} differs from the plain step's"
    compiled.train()
    for shape, part in examples if has_dropout else []:
        _, gradient = loss_and_gradient(compiled, as_static(part, [shape]), runtime)
        if not gradient.isfinite().all():
            return "its gradient is not finite"
    return None


def loss_and_gradient(loss_of: nn.Module, part: MicroBatch, runtime: Runtime) -> tuple[Tensor, Tensor]:
    """On a GPU, summed over three passes: a CUDA graph is warmed up, then recorded, and then replayed."""
    loss_of.zero_grad()
    total = torch.zeros((), device=runtime.device)
    for _ in range(3 if runtime.device.type == "cuda" else 1):
        with runtime.autocast():
            loss = loss_of(deliver(part, runtime)).sum()
        (LOSS_SCALE * loss).backward()
        total += loss.detach()
    gradients = [parameter.grad.flatten() for parameter in loss_of.parameters() if parameter.grad is not None]
    return total, torch.cat(gradients)
