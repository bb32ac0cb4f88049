"""Checkpoints: typed in memory, and on disk one file of tensors and plain values, written whole or not at all."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from extras.encoders import ENCODERS
from extras.encoders.own_forward import accepting_packings
from model import Config, Encoder
from support.cli import UserError
from support.files import replacing
from support.tensors import CHECKPOINT_FORMAT, read_checkpoint


class Head(NamedTuple):
    """What the weights outside the encoder are for. All but the kind is known only after fine-tuning."""

    kind: str | None  # a pretraining objective, sequence, span or token
    task: str | None = None
    labels: list[str] | None = None
    pooling: str | None = None
    max_length: int | None = None
    multi_label: bool | None = None
    texts: int | None = None  # in an example: 1, or 2 for pairs


class Pretraining(NamedTuple):
    """What a run trained on, and how far it got."""

    inputs: dict[str, str | None]  # hashes of its files
    corpus: list[str]  # the sources
    hardware: str
    code: str  # a hash
    day: int
    step: int
    epoch: float
    tokens: int
    seconds: float


class Resume(NamedTuple):
    optimizer: dict[str, Any]
    log_bytes: int
    days: list[int]  # whose files are written from this one


@dataclass(frozen=True)
class Checkpoint:
    weights: dict[str, Tensor]
    arch: str
    config: Config
    tokenizer: str  # the text of its tokenizer.json
    head: Head
    settings: dict[str, Any] = field(default_factory=dict)  # of the command that trained it
    rehearsal: bool = False
    pretraining: Pretraining | None = None  # in a run's files
    resume: Resume | None = None  # in last.pt
    # Where pretrained.load found it. Neither is stored.
    path: Path | None = None  # None for the Hub
    hash: str = ""

    @classmethod
    def of(cls, network: Any, tokenizer: str, head: Head, settings: Any, rehearsal: bool) -> "Checkpoint":
        weights = {name: weight.cpu() for name, weight in network.state_dict().items()}
        arch = next(name for name, kind in ENCODERS.items() if type(network.encoder) is kind)
        return cls(weights, arch, network.encoder.config, tokenizer, head, dataclasses.asdict(settings), rehearsal)

    def stored(self) -> dict[str, Any]:
        stored = {
            "format": CHECKPOINT_FORMAT,
            "model": self.weights,
            "arch": self.arch,
            "architecture": dataclasses.asdict(self.config),
            "tokenizer": self.tokenizer,
            "head": {key: value for key, value in self.head._asdict().items() if key == "kind" or value is not None},
            "settings": self.settings,
            "rehearsal": self.rehearsal,
        }
        if self.pretraining:
            stored |= self.pretraining._asdict()
        if self.resume:
            stored["resume"] = self.resume._asdict()
        return stored

    def __getitem__(self, key: str) -> Any:
        """By stored key, as a subclass of extras.system.System may read its teacher."""
        return self.stored()[key]


def write(path: Path, checkpoint: Checkpoint) -> None:
    with replacing(path) as file:
        torch.save(checkpoint.stored(), file)


def read(path: Path) -> Checkpoint:
    stored = read_checkpoint(path)
    if stored["arch"] in ENCODERS:
        config = ENCODERS[stored["arch"]].config_type(**stored["architecture"])
    else:  # its tokenizer and its record can still be read
        config = Config(**{field.name: stored["architecture"][field.name] for field in dataclasses.fields(Config)})
    is_from_run = stored.keys() >= set(Pretraining._fields)
    return Checkpoint(
        weights=stored["model"],
        arch=stored["arch"],
        config=config,
        tokenizer=stored["tokenizer"],
        head=Head(*map(stored["head"].get, Head._fields)),
        settings=stored.get("settings", {}),
        rehearsal=stored.get("rehearsal", False),
        pretraining=Pretraining(*(stored[key] for key in Pretraining._fields)) if is_from_run else None,
        resume=Resume(**stored["resume"]) if "resume" in stored else None,
    )


def encoder_of(checkpoint: Checkpoint, fresh: bool = False, dropout: float | None = None) -> Encoder:
    """The checkpoint's encoder, or a `fresh` one of the same shape."""
    if checkpoint.arch not in ENCODERS:
        raise UserError(f"this version has no architecture {checkpoint.arch!r}: upgrade")
    config = checkpoint.config
    if dropout is not None:
        config = dataclasses.replace(config, dropout=dropout)
    encoder = ENCODERS[checkpoint.arch](config)
    if not fresh:
        load_weights(encoder, checkpoint.weights, "encoder.")
    return accepting_packings(encoder)


def has_mlm_head(checkpoint: Checkpoint) -> bool:
    return checkpoint.weights.keys() >= {"transform.weight", "bias"}


def load_pretrained_head(network: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """The layers of a fine-tuning head that were pretrained: BERT's pooler, or ModernBERT's first two."""
    for names in (["pooler"], ["transform", "norm"]):
        if hasattr(network, names[0]) and f"{names[0]}.weight" in weights:
            for name in names:
                load_weights(getattr(network, name), weights, f"{name}.")


def load_weights(module: nn.Module, weights: Mapping[str, Tensor], prefix: str = "") -> None:
    """Fill every weight of `module` from `weights[prefix + name]`. None is ever left as it was initialised."""
    own = module.state_dict()
    for name, weight in own.items():
        if prefix + name not in weights:
            raise UserError(f"the checkpoint lacks the weight {prefix + name}")
        if (shape := tuple(weights[prefix + name].shape)) != weight.shape:
            raise UserError(f"the checkpoint's {prefix + name} has shape {shape}, not {tuple(weight.shape)}")
    module.load_state_dict({name: weights[prefix + name] for name in own})
