"""Contenders that take turns, each in a process of its own."""

import contextlib
import multiprocessing
import resource
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import torch
from torch.autograd import DeviceType

from support.cli import UserError
from support.runtime import Runtime

Steps = Iterator[object]  # each `next` takes one training step


@dataclass(frozen=True)
class Work:
    start: Callable[[Runtime], Steps]
    steps: int  # in a turn
    amount: float  # the tokens or examples in those


def race(entrants: dict[str, Work], runtime: Runtime, rounds: int, unit: str) -> list[dict[str, Any]]:
    """All warm up, and then take interleaved turns."""
    with contextlib.ExitStack() as closing:
        pipes = {name: closing.enter_context(contender(work, runtime)) for name, work in entrants.items()}
        try:
            for pipe in pipes.values():
                pipe.recv()
            seconds: dict[str, list[float]] = {name: [] for name in pipes}
            for _ in range(rounds):
                for name, pipe in pipes.items():
                    seconds[name].append(ask(pipe, another_turn=True))
            reports = {name: ask(pipe, another_turn=False) for name, pipe in pipes.items()}
        except (EOFError, ConnectionError):
            raise UserError("a contender died; if memory ran out, lower --batch-size") from None

    rows = compared({name: [work.amount / turn for turn in seconds[name]] for name, work in entrants.items()}, unit)
    for row, (name, (peak_bytes, kernel_seconds)) in zip(rows, reports.items(), strict=True):
        row["seconds"] = statistics.median(seconds[name])
        row["peak_mb"] = peak_bytes / 2**20
        if kernel_seconds:
            row["gpu_idle"] = max(0.0, 1 - kernel_seconds / row["seconds"])
    return rows


def compared(rates: dict[str, list[float]], unit: str) -> list[dict[str, Any]]:
    """From each contender's rate in each round. A ratio is the median over the rounds of plainbert's rate to its."""
    rows = []
    for name, own in rates.items():
        ratios = [ours / theirs for ours, theirs in zip(rates["plainbert"], own, strict=True)]
        row = {"contender": name, "rate": statistics.median(own), "unit": unit}
        rows.append(row | {"ratio": statistics.median(ratios), "ratio_range": [min(ratios), max(ratios)]})
    return rows


def ask(pipe: Connection, another_turn: bool) -> Any:
    pipe.send(another_turn)
    return pipe.recv()


@contextlib.contextmanager
def contender(work: Work, runtime: Runtime) -> Iterator[Connection]:
    context = multiprocessing.get_context("spawn")
    pipe, far_end = context.Pipe()
    process = context.Process(target=serve, args=(work, str(runtime.device), runtime.precision, far_end))
    with far_end:
        process.start()
    try:
        yield pipe
    finally:
        process.kill()
        process.join()


def serve(work: Work, device: str, precision: str, pipe: Connection) -> None:
    runtime = Runtime(device, precision)
    steps = work.start(runtime)

    def turn() -> float:
        start = time.perf_counter()
        for _ in range(work.steps):
            next(steps)
        runtime.wait_for_device()
        return time.perf_counter() - start

    pipe.send(turn())
    while pipe.recv():
        pipe.send(turn())
    if runtime.device.type == "cuda":
        pipe.send((torch.cuda.max_memory_allocated(), kernel_seconds_of(turn)))
    else:
        pipe.send((peak_resident_bytes(), None))


def kernel_seconds_of(action: Callable[[], object]) -> float:
    with torch.profiler.profile() as profile:
        action()
    on_gpu = [event for event in profile.key_averages() if event.device_type == DeviceType.CUDA]
    return sum(event.self_device_time_total for event in on_gpu if not event.is_user_annotation) / 1e6


def peak_resident_bytes() -> int:
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    with open("/proc/self/status") as status:  # getrusage would include the parent's peak
        return 1024 * next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))
