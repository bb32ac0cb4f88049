"""The process: its device and precision, its place among the ranks, and the clock and signals that they share."""

import contextlib
import hashlib
import importlib
import os
import platform
import re
import signal
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from model import send
from support.devices import PRECISIONS, choose_device, choose_precision, start_gpu

LAUNCHED, LAUNCHER = time.monotonic(), os.getppid()
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP)


def seed_of(*key: object) -> int:
    """A seed for one purpose, such as (seed, "dropout", step, rank). Nearby keys give unrelated streams."""
    return int.from_bytes(hashlib.sha256(repr(key).encode()).digest()[:7])


class Runtime:
    def __init__(self, device: str = "auto", precision: str = "auto") -> None:
        self.rank, self.ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        self.local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        self.device = choose_device(device, int(os.environ.get("LOCAL_RANK", 0)), self.local_ranks)
        if self.device.type == "cuda":
            start_gpu(self.device)
        self.precision = choose_precision(precision, self.device)
        self.flash = False  # until support.flash has checked it

    @contextlib.contextmanager
    def connected(self) -> Iterator[None]:
        """Join the other ranks. Tensors on the CPU go through gloo, so sharing them never waits for a GPU."""
        if self.ranks > 1:
            # Imported later (as the optimiser does), this module would keep the process group in its default
            # arguments. The group's threads would then outlive Python, and now and then abort a finished run.
            importlib.import_module("torch.distributed.nn")
            dist.init_process_group("cpu:gloo,cuda:nccl" if self.device.type == "cuda" else "gloo")
            self.sum(torch.zeros(1))
        yield
        if self.ranks > 1:
            self.sum(torch.zeros(1))  # rank 0 may still be saving
            dist.destroy_process_group()

    def parallel(self, network: nn.Module) -> nn.Module:
        if self.ranks == 1:
            return network
        # No device_ids: DDP would then move every input to the GPU, and padded rows are to stay on the CPU.
        return DistributedDataParallel(network, gradient_as_bucket_view=True)

    def accumulating(self, network: nn.Module, is_last: bool) -> contextlib.AbstractContextManager[Any]:
        """Gradients cross ranks with a step's last micro-batch only."""
        keep_local = isinstance(network, DistributedDataParallel) and not is_last
        return network.no_sync() if keep_local else contextlib.nullcontext()  # type: ignore[operator]

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        if self.precision == "fp32":
            return contextlib.nullcontext()
        return torch.autocast(self.device.type, PRECISIONS[self.precision])

    def send(self, tensor: Tensor) -> Tensor:
        return send(tensor, self.device)

    def sum(self, tensor: Tensor) -> Tensor:
        """The total over all ranks, on the CPU."""
        tensor = tensor.detach().cpu().double().clone()
        if self.ranks > 1:
            dist.all_reduce(tensor)
        return tensor

    def wait_for_device(self) -> None:
        if self.device.type != "cpu":
            torch.accelerator.synchronize()

    def hardware(self) -> str:
        if self.device.type == "cuda":
            name = torch.cuda.get_device_name(self.device)
        else:
            info = Path("/proc/cpuinfo")
            model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
            name = (
                f"{model[1] if model else platform.machine()} ({self.device.type}, {torch.get_num_threads()} threads)"
            )
        return f"{self.ranks} x {name}, {self.precision}"


class Clock:
    """Training time by rank 0's clock, and whether to stop. One small collective a step gives all ranks the same."""

    def __init__(self, runtime: Runtime, seconds: float, exit_after: float | None) -> None:
        self.runtime, self.seconds, self.exit_after = runtime, seconds, exit_after
        self.signalled = self.suspended = self.stop = False
        self.last_tick, self.last_step = time.monotonic(), 0.0

    @contextlib.contextmanager
    def catching_signals(self) -> Iterator[None]:
        numbers = (*STOP_SIGNALS, signal.SIGCONT)
        before = {number: signal.getsignal(number) for number in numbers}
        for number in numbers:
            if number != signal.SIGHUP or before[number] != signal.SIG_IGN:  # nohup stays nohup
                signal.signal(number, self.on_signal)
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def on_signal(self, number: int, frame: object) -> None:
        if number == signal.SIGCONT:
            self.suspended = True
        else:
            self.signalled = True

    def tick(self) -> float:
        """Call after each step. Returns the training time so far."""
        now = time.monotonic()
        orphaned = "TORCHELASTIC_RUN_ID" in os.environ and os.getppid() != LAUNCHER
        is_first = self.runtime.rank == 0
        overdue = is_first and self.exit_after is not None and now - LAUNCHED >= self.exit_after
        shared = [is_first * (now - self.last_tick), self.signalled or orphaned or overdue, self.suspended]
        step, stop, suspended = self.runtime.sum(torch.tensor(shared, dtype=torch.float64)).tolist()
        self.last_step = self.last_step if suspended else step  # a step that was suspended counts like the one before
        self.seconds += self.last_step
        self.last_tick, self.stop, self.suspended = now, bool(stop), False
        return self.seconds

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Evaluating and saving are not training time."""
        self.runtime.wait_for_device()
        start = time.monotonic()
        yield
        self.last_tick += time.monotonic() - start
