"""The process: its device and precision, its place among the ranks, and whether it may use flash attention."""

import contextlib
import copy
import ctypes
import hashlib
import os
import platform
import re
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.nn  # if imported after the process group starts, it keeps the group's threads alive at exit
from torch import Tensor

from model import HAS_AMX, Config, Dropout, Packing, self_attention, send, suits_flash
from support import cli
from support.cli import UserError, first_line, note

PRECISIONS = {"auto": None, "fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
PRECISION_HELP = "auto is bf16 where that is fast, and otherwise fp16 on a GPU and fp32 on a CPU"
NARROW = 128  # up to this hidden size, casting and planning for each new shape cost a CPU more than bf16 saves
M_TRIM_THRESHOLD = -1  # from malloc.h
M_MMAP_MAX = -4

device_name = cli.checked(str, re.compile(r"auto|cpu|mps|cuda(:\d+)?").fullmatch, "auto, cpu, mps, cuda or cuda:N")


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
        self.precision_flag = precision
        self.precision = choose_precision(precision, self.device)
        self.flash = False

    @property
    def autocast_dtype(self) -> torch.dtype | None:
        return None if self.precision == "fp32" else PRECISIONS[self.precision]

    def tune(self, config: Config, has_few_shapes: bool = False) -> None:
        """Set up for training such an encoder. With few shapes of batch, bf16 pays sooner, unless it is AMX's."""
        is_narrow = config.hidden < NARROW if has_few_shapes and not HAS_AMX else config.hidden <= NARROW
        if self.precision_flag == "auto" and self.device.type == "cpu" and is_narrow:
            self.precision = "fp32"
        keep_freed_memory()
        # An H100 prefers cuDNN where there is a mask. It plans anew for each shape, and may round dropout coarsely.
        torch.backends.cuda.enable_cudnn_sdp(False)
        self.flash = flash_works(config, self.device, self.precision)

    @contextlib.contextmanager
    def process_group(self) -> Iterator[None]:
        """Join the other ranks, which torchrun has started. Tensors on the CPU go through gloo, and wait for no GPU."""
        if self.ranks > 1:
            dist.init_process_group("cpu:gloo,cuda:nccl" if self.device.type == "cuda" else "gloo")
            self.sum(torch.zeros(1))  # a barrier
        yield
        if self.ranks > 1:
            self.sum(torch.zeros(1))  # rank 0 may still be saving
            dist.destroy_process_group()

    def alone(self) -> "Runtime":
        """The same device, as if there were no other rank."""
        alone = copy.copy(self)
        alone.rank, alone.ranks = 0, 1
        return alone

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, self.autocast_dtype, enabled=self.autocast_dtype is not None)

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


# Choosing the device and the precision.


def choose_device(name: str, local_rank: int = 0, local_ranks: int = 1) -> torch.device:
    """auto is never MPS, which keeps a compiled graph for each shape. Packed batches have a new one at most steps."""
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if name == "auto":
        name = "cuda" if gpus else "cpu"
        if not gpus and (reason := why_gpu_is_unseen()):
            raise UserError(f"{reason}. To run on the CPU, add --device cpu")
    if name == "mps" and (local_ranks > 1 or not torch.backends.mps.is_available()):
        raise UserError("--device mps needs a Mac and a single process: use --device cpu")
    if not name.startswith("cuda"):
        return torch.device(name)
    if not gpus:
        raise UserError(f"--device {name}: {why_gpu_is_unseen() or 'PyTorch sees no GPU; use --device cpu'}")
    if local_ranks > gpus:
        advice = f"--nproc_per_node {gpus} trains on the same batches, as does plain `python train.py` on one GPU"
        raise UserError(f"{local_ranks} ranks but {gpus} GPU(s): {advice}")
    if name != "cuda" and (local_ranks > 1 or int(name[5:]) >= gpus):
        raise UserError(f"--device {name} does not fit {local_ranks} rank(s) on {gpus} GPU(s): use --device cuda")
    return torch.device(f"cuda:{local_rank}" if name == "cuda" else name)


def has_nvidia_card() -> bool:
    """As the driver sees it, whatever PyTorch was built for."""
    return any(Path("/dev").glob("nvidia[0-9]*"))


def why_gpu_is_unseen() -> str | None:
    """For when PyTorch finds no GPU. None if there is none, or if the user has hidden them."""
    if not has_nvidia_card() or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    cause = "cannot start it, most often since the driver is older than its CUDA"
    if torch.version.cuda is None:
        cause = "is a build for CPUs"
    advice = f"For cards up to the H100: {install_command('cu126')} (for later ones, update the driver and use cu130)"
    return f"this machine has an NVIDIA GPU, but torch {torch.__version__} {cause}. {advice}"


def install_command(cuda: str) -> str:
    """It names no version, since an index may lack the installed one: that for CUDA 12.6 ends at torch 2.14."""
    return f"pip install --force-reinstall torch --index-url https://download.pytorch.org/whl/{cuda}"


def start_gpu(device: torch.device) -> None:
    """Run one kernel. PyTorch's default wheel sees a V100, but has no code for anything before Turing."""
    try:
        with warnings.catch_warnings(action="ignore"):  # its own account of that, which is long
            torch.cuda.set_device(device)
            torch.ones(1, device=device).add(1).cpu()
    except RuntimeError as error:
        if "no kernel image" not in str(error):
            raise UserError(f"{device} cannot be used ({first_line(error)}): choose another --device") from None
        card = torch.cuda.get_device_name(device)
        advice = install_command("cu126" if torch.cuda.get_device_capability(device) < (10, 0) else "cu130")
        raise UserError(f"torch {torch.__version__} has no kernels for this {card}: {advice}") from None


def choose_precision(name: str, device: torch.device) -> str:
    """bf16 only where the hardware has it: emulated, it is many times slower than fp32."""
    if name != "auto":
        return name
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    return "bf16" if device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16") else "fp32"


def keep_freed_memory() -> None:
    """glibc hands each large block back to the system, and every step would then fault its pages in afresh.

    Raising M_MMAP_THRESHOLD would do too, but before version 2.35 anything over 32 MB is refused.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        if mallopt(M_MMAP_MAX, 0):  # alone, the other setting would make things worse
            mallopt(M_TRIM_THRESHOLD, 2**30)


# Flash attention is used only where the card has it, and only after it has matched plain attention there.

LENGTHS = (150, 1, 37, 8)  # one sequence is longer than the kernel's blocks of 128
HEADS = 2
REACH = 3  # of local attention
TOLERANCE = 0.03  # bf16 keeps 8 bits


def flash_works(config: Config, device: torch.device, precision: str) -> bool:
    dtype = PRECISIONS[precision]
    head_size = config.hidden // config.heads
    if not (dtype and suits_flash(dtype, head_size) and has_flash(device)):
        return False
    try:
        fault = find_flash_fault(head_size, dtype, device)
    except Exception as error:  # a private operator, which may change or be left out of a build
        fault = first_line(error)
    if fault:
        outcome = "so attention runs on padded sequences, which is slower"
        note(f"flash attention failed its check ({fault}), {outcome}", every_rank=True)
    return not fault


def has_flash(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def find_flash_fault(head_size: int, dtype: torch.dtype, device: torch.device) -> str | None:
    rng = torch.Generator().manual_seed(0)
    mask = torch.arange(max(LENGTHS)) < torch.tensor(LENGTHS)[:, None]
    qkv = torch.randn(sum(LENGTHS), 3 * HEADS * head_size, generator=rng).to(dtype)
    weights = torch.randn(sum(LENGTHS), HEADS * head_size, generator=rng).to(dtype)
    packing = Packing.of(mask, device)._replace(flash=True)

    for reach in (None, REACH):
        expected = attend(qkv.float(), Packing.of(mask), weights, 0.0, reach)
        found = attend(qkv.to(device), packing, weights, 0.0, reach)
        for name, ours, plain in zip(("output", "gradient"), found, expected, strict=True):
            if not is_close(ours, plain, TOLERANCE):
                return f"its {name} differs from plain attention's"

    # With equal scores and values of 1, a token's output is the share of its weights that were kept, over 1 - rate.
    # For a rate of a half, in a sequence of T tokens, that has a mean of 1 and a variance of 1 / T.
    even = torch.zeros_like(qkv)
    even[:, 2 * HEADS * head_size :] = 1
    output, gradient = attend(even.to(device), packing, weights, dropout=0.5, reach=None)
    kept = output[: LENGTHS[0]]
    if not (0.95 < kept.mean() < 1.05 and 0.5 < kept.var() * LENGTHS[0] < 2):
        return "its dropout has another rate"
    # The output is linear in the values, so these are equal only if the backward pass drops the same weights.
    value_gradient = gradient[:, 2 * HEADS * head_size :]
    if not is_close(value_gradient[: LENGTHS[0]].sum(0), (output * weights)[: LENGTHS[0]].sum(0), TOLERANCE):
        return "its backward pass drops other weights"
    return None


def attend(qkv: Tensor, packing: Packing, weights: Tensor, dropout: float, reach: int | None) -> list[Tensor]:
    """The output, and the gradient of its weighted sum. The random stream is left as it was."""
    qkv = qkv.clone().requires_grad_()
    with torch.random.fork_rng([qkv.device] if qkv.is_cuda else []):
        torch.manual_seed(0)
        output = self_attention(qkv, packing, HEADS, Dropout(dropout), reach)
    (gradient,) = torch.autograd.grad(output, qkv, weights.to(output))
    return [output.detach().float().cpu(), gradient.float().cpu()]


def is_close(found: Tensor, expected: Tensor, tolerance: float) -> bool:
    """False for a NaN too."""
    return bool((found - expected).norm() <= tolerance * expected.norm())
