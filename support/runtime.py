"""The process: its device and precision, and its place among the ranks."""

import contextlib
import hashlib
import importlib
import os
import platform
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from model import Config, send
from support.devices import (
    PRECISIONS,
    avoid_cudnn_attention,
    choose_device,
    choose_precision,
    keep_freed_memory,
    start_gpu,
)
from support.flash import flash_works


def seed_of(*key: object) -> int:
    """A seed for one purpose, such as (seed, "dropout", step, rank). Nearby keys give unrelated streams."""
    return int.from_bytes(hashlib.sha256(repr(key).encode()).digest()[:7])


class Runtime:
    def __init__(self, device: str = "auto", precision: str = "auto") -> None:
        self.rank = int(os.environ.get("RANK", 0))
        self.ranks = int(os.environ.get("WORLD_SIZE", 1))
        self.local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        self.device = choose_device(device, int(os.environ.get("LOCAL_RANK", 0)), self.local_ranks)
        if self.device.type == "cuda":
            start_gpu(self.device)
        self.precision = choose_precision(precision, self.device)
        self.flash = False

    def tune(self, config: Config) -> None:
        """Set the libraries up for training such an encoder."""
        keep_freed_memory()
        avoid_cudnn_attention()
        self.flash = flash_works(config, self.device, self.precision)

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
            processor = model[1] if model else platform.machine()
            name = f"{processor} ({self.device.type}, {torch.get_num_threads()} threads)"
        return f"{self.ranks} x {name}, {self.precision}"
