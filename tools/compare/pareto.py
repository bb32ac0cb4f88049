"""For a study of several sizes: which are worth their parameters and their latency."""

import statistics
import time
from collections.abc import Sequence

import torch

from support.runtime import Runtime
from support.weights.checkpoint import Checkpoint, encoder_of
from tools.compare.study import Row, scores

ROW_LENGTH = 128
ROUNDS = 15


def on_front(points: Sequence[Sequence[float]]) -> list[bool]:
    """For each point of costs, whether no other is as low in all of them and lower in one."""
    return [
        not any(other != point and all(a <= b for a, b in zip(other, point, strict=True)) for other in points)
        for point in points
    ]


@torch.no_grad()
def measure(sources: Sequence[Checkpoint], runtime: Runtime) -> list[tuple[int, float]]:
    """Each encoder's parameters, and its median milliseconds for one row. Equal shapes are timed once."""
    shapes = [(source.arch, source.config) for source in sources]
    encoders = {
        shape: encoder_of(source, fresh=True).to(runtime.device).eval()
        for shape, source in dict(zip(shapes, sources, strict=True)).items()
    }
    length = min(ROW_LENGTH, *(source.config.max_length for source in sources))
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


def table(rows: Sequence[Row], heading: str, tasks: Sequence[str]) -> tuple[list[list[str]], str]:
    """Its lines and its caption, or nothing if all pretrained rows are of one size."""
    rows = [row for row in rows if row.runs and row.runs[0].final.shape and scores(row.jobs, tasks)]
    if len({row.size for row in rows}) < 2:
        return [], ""
    runtime = Runtime()
    costs = measure([shape for row in rows if (shape := row.runs[0].final.shape)], runtime)
    means = [statistics.fmean(scores(row.jobs, tasks)) for row in rows]
    front = on_front([(-mean, *cost) for mean, cost in zip(means, costs, strict=True)])
    lines = [["Size", "Pretraining", heading, "Parameters", "Latency (ms)", "Pareto front"]]
    for row, mean, (parameters, latency), is_on in zip(rows, means, costs, front, strict=True):
        lines.append([row.size, row.name, f"{mean:.1f}", f"{parameters:,}", f"{latency:.2f}", "yes" if is_on else ""])
    return lines, (
        "A row is on the Pareto front if no other matches it in score, parameters and latency and beats it in one. "
        f"Latency is the encoder's on one row of {ROW_LENGTH} tokens, the median of {ROUNDS} interleaved turns, "
        f"measured for this report on {runtime.hardware()}."
    )
