"""Contenders that take turns, each in a process of its own."""

import contextlib
import multiprocessing
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import torch

from support.cli import UserError
from support.files import Record
from support.identity import ROOT
from support.run_folder import read_log
from support.runtime import Runtime

Steps = Iterator[object]  # each `next` takes one training step
WARM_UP_STEPS = 10
TURN_STEPS = 15
UNTIMED_TURNS = 2  # the first warms up, and on a GPU the last is profiled


class Work(NamedTuple):
    start: Callable[[Runtime], Steps]
    steps: int  # in a turn
    amounts: Sequence[float]  # the tokens or examples of each turn, from the one that warms up


def take_turns(entrants: dict[str, Work], runtime: Runtime, rounds: int, unit: str) -> list[Record]:
    """All warm up, and then take interleaved turns."""
    with contextlib.ExitStack() as closing:
        pipes = {name: closing.enter_context(contender(work, runtime)) for name, work in entrants.items()}
        try:
            for pipe in pipes.values():
                pipe.recv()
            turns = [{name: ask(pipe, another_turn=True) for name, pipe in pipes.items()} for _ in range(rounds)]
            reports = {name: ask(pipe, another_turn=False) for name, pipe in pipes.items()}
        except (EOFError, ConnectionError):
            raise UserError("a contender died; if memory ran out, lower --batch-size") from None

    speeds = [{name: entrants[name].amounts[at] / turn[name] for name in turn} for at, turn in enumerate(turns, 1)]
    rows = compared(speeds, unit)
    for row, (name, (peak_bytes, kernel_seconds)) in zip(rows, reports.items(), strict=True):
        row |= {"seconds": statistics.median(turn[name] for turn in turns), "peak_mb": peak_bytes / 2**20}
        if kernel_seconds:
            row["gpu_idle"] = max(0.0, 1 - kernel_seconds / row["seconds"])
    return rows


def compared(rounds: Sequence[dict[str, float]], unit: str) -> list[Record]:
    """From each contender's speed in each round. A ratio is the median over the rounds of plainbert's to its."""
    rows = []
    for name in rounds[0]:
        ratios = [speeds["plainbert"] / speeds[name] for speeds in rounds]
        row = {"contender": name, "rate": statistics.median(speeds[name] for speeds in rounds), "unit": unit}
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
    if runtime.device.type != "cuda":
        return pipe.send((peak_resident_bytes(), None))
    peak_bytes = torch.cuda.max_memory_allocated()
    with torch.profiler.profile() as profile:
        turn()
    on_gpu = [event for event in profile.key_averages() if event.device_type == torch.autograd.DeviceType.CUDA]
    pipe.send((peak_bytes, sum(event.self_device_time_total for event in on_gpu if not event.is_user_annotation) / 1e6))


def peak_resident_bytes() -> int:
    """0 on Windows, where it is not measured."""
    if sys.platform == "linux":
        with open("/proc/self/status") as status:  # getrusage would include the parent's peak
            return 1024 * next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))
    if sys.platform == "win32":
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


# Whole train.py commands that take turns. All but one are suspended, and rates come from their own logs.

# Run by `python -c`, with train.py's folder, a delay and its flags. The delay is spent in Python, holding its lock.
SCRIPT = """
import dataclasses, sys, time
folder, delay, *flags = sys.argv[1:]
sys.path.insert(0, folder)
import objectives, train

plain = objectives.OBJECTIVES["shuffle_random"]

def slowed(*arguments):
    end = time.thread_time() + float(delay)
    while time.thread_time() < end:
        pass
    return plain.corrupt(*arguments)

objectives.OBJECTIVES["shuffle_random"] = dataclasses.replace(plain, corrupt=slowed)
train.main(flags)
"""


class SuspendedRun:
    def __init__(self, process: subprocess.Popen[bytes], folder: Path) -> None:
        self.process = process
        self.folder = folder
        self.log: list[dict[str, float]] = []

    def take(self, steps: int) -> None:
        """Go on for at least so many steps."""
        goal = len(self.log) + steps
        os.killpg(self.process.pid, signal.SIGCONT)
        log = self.folder / "log.jsonl"
        while not log.exists() or log.read_bytes().count(b"\n") < goal:
            if self.process.poll() is not None:
                raise UserError("train.py ended before it was timed")
            time.sleep(0.1)
        os.killpg(self.process.pid, signal.SIGSTOP)
        self.log = read_log(self.folder)

    def turn(self) -> tuple[float, float]:
        """Tokens a second and seconds a step, without the step that was suspended."""
        before = len(self.log)
        self.take(1 + TURN_STEPS)
        first, last = self.log[before], self.log[-1]
        seconds = last["seconds"] - first["seconds"]
        return (last["tokens"] - first["tokens"]) / seconds, seconds / (last["step"] - first["step"])


@contextlib.contextmanager
def started(flags: Sequence[str], threads: int, delay: float = 0.0) -> Iterator[SuspendedRun]:
    """A warmed-up, suspended run of train.py, with its corruption slowed by `delay` seconds."""
    if sys.platform == "win32":
        raise UserError("it suspends processes, which Windows cannot")
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-c", SCRIPT, str(ROOT), str(delay), *flags]
        command += ["--steps", "1000000", "--log-every", "1", "--out", folder]
        environment = os.environ | {"OMP_NUM_THREADS": str(threads)}
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, env=environment, start_new_session=True)
        try:
            run = SuspendedRun(process, Path(folder))
            run.take(WARM_UP_STEPS)
            yield run
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
