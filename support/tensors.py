"""Files of tensors, read without running code and with their damage named."""

import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch

from support.cli import UserError, first_line
from support.files import check_format

CHECKPOINT_FORMAT = 1


def safetensors() -> Any:
    try:
        import safetensors.torch
    except ImportError:
        raise UserError("Hugging Face weights need an extra: pip install safetensors") from None
    return safetensors.torch


def read_tensors(path: Path) -> Any:
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        if "GLOBAL" in str(error):
            raise UserError(f"{path} holds Python objects, which could run code when loaded; it is refused") from None
        raise UserError(f"{path} is damaged, or is not a checkpoint") from None
    except (FileNotFoundError, PermissionError, IsADirectoryError, MemoryError):
        raise
    except Exception as error:  # a damaged file fails in many ways
        raise UserError(f"{path} is truncated or damaged, or is not a checkpoint ({first_line(error)[:60]})") from None


def read_checkpoint(path: Path) -> dict[str, Any]:
    """As it is stored."""
    stored = read_tensors(path)
    check_format(stored, CHECKPOINT_FORMAT, path)
    for key in ("model", "arch", "architecture", "tokenizer", "head"):
        if key not in stored:
            raise UserError(f"{path} is not a whole checkpoint: it has no {key!r}")
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():  # torch.load does not check the sums that torch.save writes
                raise UserError(f"{path} is damaged: its checksum does not match")
    return stored
