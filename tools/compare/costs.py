"""What a model costs: FLOPs in pretraining, and parameters and latency in use."""

import operator
import statistics
import time
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import data
from extras import checkpoints
from extras.encoders import ENCODERS
from extras.pretraining.command import set_up
from extras.pretraining.continuing import Start
from extras.pretraining.settings import Settings
from extras.pretraining.steps import Loss, build_step
from model import Config
from support.cli import UserError, note
from support.run_folder import CORPUS
from support.runtime import Runtime
from tools.compare.runs import Run

COUNTED_TOKENS = 4096
LATENCY_LENGTH = 128
ROUNDS = 15


def flops_per_token(run: Run) -> float:
    """Of the matrix products in one small step, forward and backward. 0 if the run's inputs are gone."""
    settings = Settings(**run.settings)
    size = min(settings.batch_size, max(1, COUNTED_TOKENS // settings.seq_len))
    settings = replace(settings, objective=run.named_objective or run.title, batch_size=size, compile=False)
    try:
        if ".py:" in run.title and not run.named_objective:
            raise UserError("a report runs only the files that --objectives names")
        corpus = data.Corpus(run.folder / "sample" if settings.data == "sample" else settings.data)
        if corpus.meta["fingerprint"] != run.config["inputs"][CORPUS]:
            raise UserError(f"{settings.data} is another corpus now")
        rebuilt = set_up(
            settings,
            corpus,
            Runtime("cpu"),
            Start.of({"init": settings.init} if settings.init else {}, checkpoints.load),
        )
    except UserError as error:
        note(f"the FLOPs of {run.folder} cannot be counted: {error}")
        return 0
    step = build_step(rebuilt.system, rebuilt.sequences, 0, Runtime("cpu"), 0, 0.0)
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:  # it cannot see into a fused kernel
        for micro in step.micro_batches:
            Loss(rebuilt.network, rebuilt.system)(micro).sum().backward()
    return counter.get_total_flops() / step.tokens


def on_front(points: Sequence[Sequence[float]]) -> list[bool]:
    """For each point of costs, whether no other is as low in all of them and lower in one."""
    return [not any(other != point and all(map(operator.le, other, point)) for other in points) for point in points]


@torch.no_grad()
def in_use(runs: Sequence[Run], runtime: Runtime) -> list[tuple[int, float]]:
    """Each encoder's parameters, and its median milliseconds for one sequence. Equal shapes are timed once."""
    shapes: list[tuple[str, Config]] = [
        (one.arch, one.config) for one in (checkpoints.read(run.weights) for run in runs)
    ]
    encoders = {shape: ENCODERS[shape[0]](shape[1]).to(runtime.device).eval() for shape in dict.fromkeys(shapes)}
    length = min(LATENCY_LENGTH, *(config.max_length for _, config in shapes))
    ids = torch.arange(length, device=runtime.device)[None] % 5
    mask = torch.ones(1, length, dtype=torch.bool)
    times = {shape: list[float]() for shape in encoders}
    for _ in range(ROUNDS):
        for shape, encoder in encoders.items():
            start = time.perf_counter()
            with runtime.autocast():
                encoder(ids, mask)
            runtime.wait_for_device()
            times[shape].append(1000 * (time.perf_counter() - start))
    return [(sum(p.numel() for p in encoders[s].parameters()), statistics.median(times[s])) for s in shapes]
