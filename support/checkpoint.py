"""Checkpoints: one file of tensors and plain values, written whole or not at all and read without running code."""

import dataclasses
import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from extras.encoders import ENCODERS
from model import Config, Encoder
from support.cli import UserError, first_line
from support.files import check_format, replacing
from support.padded import accepting_packings

FORMAT = 1
Checkpoint = dict[str, Any]


def contents(network: Any, tokenizer: str, head: dict[str, Any], **record: Any) -> Checkpoint:
    """What every checkpoint holds. `head` says what the weights outside the encoder are for."""
    return {
        "format": FORMAT,
        "model": {name: weight.cpu() for name, weight in network.state_dict().items()},
        "arch": next(name for name, kind in ENCODERS.items() if type(network.encoder) is kind),
        "architecture": dataclasses.asdict(network.encoder.config),
        "tokenizer": tokenizer,
        "head": head,
        **record,
    }


def write(path: Path, checkpoint: Checkpoint) -> None:
    with replacing(path) as file:
        torch.save(checkpoint, file)


def load_tensors(path: Path) -> Any:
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


def read(path: Path) -> Checkpoint:
    checkpoint = load_tensors(path)
    check_format(checkpoint, FORMAT, path)
    for key in ("model", "arch", "architecture", "tokenizer", "head"):
        if key not in checkpoint:
            raise UserError(f"{path} is not a whole checkpoint: it has no {key!r}")
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():  # torch.load does not check the sums that torch.save writes
                raise UserError(f"{path} is damaged: its checksum does not match")
    return checkpoint


def config_of(checkpoint: Checkpoint) -> Config:
    if checkpoint["arch"] not in ENCODERS:
        raise UserError(f"this version has no architecture {checkpoint['arch']!r}: upgrade")
    return Config(**checkpoint["architecture"])


def encoder_of(checkpoint: Checkpoint, fresh: bool = False, dropout: float | None = None) -> Encoder:
    """The checkpoint's encoder, or a `fresh` one of the same shape."""
    config = config_of(checkpoint)
    encoder = ENCODERS[checkpoint["arch"]](config if dropout is None else dataclasses.replace(config, dropout=dropout))
    if not fresh:
        load_weights(encoder, checkpoint["model"], "encoder.")
    return accepting_packings(encoder)


def has_mlm_head(checkpoint: Checkpoint) -> bool:
    return "transform.weight" in checkpoint["model"]


def load_weights(module: nn.Module, weights: Mapping[str, Tensor], prefix: str = "") -> None:
    """Fill every weight of `module` from `weights[prefix + name]`. None is ever left as it was initialised."""
    own = module.state_dict()
    for name, weight in own.items():
        if prefix + name not in weights:
            raise UserError(f"the checkpoint lacks the weight {prefix + name}")
        if (shape := tuple(weights[prefix + name].shape)) != weight.shape:
            raise UserError(f"the checkpoint's {prefix + name} has shape {shape}, not {tuple(weight.shape)}")
    module.load_state_dict({name: weights[prefix + name] for name in own})
