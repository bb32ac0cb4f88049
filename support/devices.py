"""Choosing the device and the precision, and setting the libraries up for them."""

import ctypes
import os
import platform
import re
import warnings
from pathlib import Path

import torch

from support import cli
from support.cli import UserError, first_line

PRECISIONS = {"auto": None, "fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
M_TRIM_THRESHOLD = -1  # from malloc.h
M_MMAP_MAX = -4

device_name = cli.checked(str, re.compile(r"auto|cpu|mps|cuda(:\d+)?").fullmatch, "auto, cpu, mps, cuda or cuda:N")


def choose_device(name: str, local_rank: int = 0, local_ranks: int = 1) -> torch.device:
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    has_mps = local_ranks == 1 and torch.backends.mps.is_available()
    if name == "auto":
        if gpus:
            name = "cuda"
        elif has_mps:
            name = "mps"
        else:
            name = "cpu"
            if local_rank == 0 and (reason := why_gpu_is_unseen()):
                cli.note(f"RUNNING ON THE CPU: {reason}. If that is meant, say --device cpu")
    if name == "mps" and not has_mps:
        raise UserError("--device mps needs a Mac and a single process: use --device cpu")
    if not name.startswith("cuda"):
        return torch.device(name)
    if not gpus:
        raise UserError(f"--device {name}: {why_gpu_is_unseen() or 'PyTorch sees no GPU; use --device cpu'}")
    if local_ranks > gpus:
        raise UserError(f"{local_ranks} ranks but {gpus} GPU(s): lower --nproc_per_node, or use --device cpu")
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
    if torch.version.cuda is None:
        cause = "is a build for CPUs"
    else:
        cause = "cannot start it, most often since the driver is older than its CUDA"
    return (
        f"this machine has an NVIDIA GPU, but torch {torch.__version__} {cause}. "
        f"For cards up to the H100: {install_command('cu126')} (cu130 for later ones)"
    )


def install_command(cuda: str) -> str:
    version = torch.__version__.partition("+")[0]
    return f"pip install --force-reinstall torch=={version} --index-url https://download.pytorch.org/whl/{cuda}"


def start_gpu(device: torch.device) -> None:
    """Run one kernel. PyTorch's default wheel sees a V100, but has no code for anything before Turing."""
    try:
        with warnings.catch_warnings(action="ignore"):  # its own account of that, which is long
            torch.cuda.set_device(device)
            torch.ones(1, device=device).add(1).cpu()
    except RuntimeError as error:
        if "no kernel image" not in str(error):
            raise UserError(f"{device} cannot be used ({first_line(error)}): choose another --device") from None
        is_old = torch.cuda.get_device_capability(device) < (10, 0)
        raise UserError(
            f"torch {torch.__version__} has no kernels for this {torch.cuda.get_device_name(device)}: "
            f"{install_command('cu126' if is_old else 'cu130')}"
        ) from None


def choose_precision(name: str, device: torch.device) -> str:
    """bf16 only where the hardware has it: emulated, it is many times slower than fp32."""
    if name != "auto":
        return name
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    return "bf16" if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported() else "fp32"


def avoid_cudnn_attention() -> None:
    """An H100 prefers it where there is a mask. It plans anew for each shape, and may round dropout to sixteenths."""
    torch.backends.cuda.enable_cudnn_sdp(False)


def keep_freed_memory() -> None:
    """glibc hands each large block back to the system, and every step would then fault its pages in afresh.

    Raising M_MMAP_THRESHOLD would do too, but before version 2.35 anything over 32 MB is refused.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        if mallopt(M_MMAP_MAX, 0):  # alone, the other setting would make things worse
            mallopt(M_TRIM_THRESHOLD, 2**30)
