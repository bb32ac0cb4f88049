"""Checkpoints: typed in memory, and on disk one file of tensors and plain values, written whole or not at all."""

import pickle
import zipfile
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from model import Config, Encoder
from support import extra, files, hub
from support.cli import UserError, first_line, note

FORMAT = 1
ENCODERS: dict[str, type[Encoder]] = {"bert": Encoder}  # by --arch; extras/encoders adds the others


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
    # Where `load` found it. Neither is stored.
    path: Path | None = None  # None for the Hub
    hash: str = ""

    @classmethod
    def of(cls, network: Any, tokenizer: str, head: Head, settings: Any, rehearsal: bool) -> "Checkpoint":
        weights = {name: weight.cpu() for name, weight in network.state_dict().items()}
        arch = next(name for name, kind in ENCODERS.items() if type(network.encoder) is kind)
        return cls(weights, arch, network.encoder.config, tokenizer, head, asdict(settings), rehearsal)

    def stored(self) -> dict[str, Any]:
        stored = {
            "format": FORMAT,
            "model": self.weights,
            "arch": self.arch,
            "architecture": asdict(self.config),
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
    write_tensors(path, checkpoint.stored())


def write_tensors(path: Path, stored: dict[str, Any]) -> None:
    with files.replacing(path) as file:
        torch.save(stored, file)


def load(name: str) -> Checkpoint:
    """What --ckpt names, with its path and a hash of its files."""
    path = find(name)
    if path and path.is_file():
        return replace(read(path), path=path, hash=files.digest(path))
    return extra(ckpt=name).load(name, path)


def find(name: str) -> Path | None:
    """A file, a Hugging Face folder, or a bare name that a folder under runs/ holds. None means a Hub id."""
    path = Path(name)
    if path.is_dir() and (days := sorted(path.glob("day*.pt"))):
        raise UserError(f"{name} is a run folder: name a file in it, such as {days[-1]}")
    if path.exists():
        return path
    if hub.is_hub_id(name) and not name.startswith("runs/"):
        return None
    held = sorted(run / name for run in Path("runs").glob("*") if (run / name).is_file()) if path.name == name else []
    if not held:
        raise UserError(f"no checkpoint {name}, here or under runs/: give a file, a model folder or a Hub id")
    newest, *older = sorted(held, key=lambda path: -path.stat().st_mtime_ns)
    others = f", the newest of {len(held)}. To take another, name it: {', '.join(map(str, older[:5]))}" if older else ""
    note(f"{name} is {newest}{others}")
    return newest


def read(path: Path) -> Checkpoint:
    stored = read_tensors(path)
    files.check_format(stored, FORMAT, path)
    for key in ("model", "arch", "architecture", "tokenizer", "head"):
        if key not in stored:
            raise UserError(f"{path} is not a whole checkpoint: it has no {key!r}")
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():  # torch.load does not check the sums that torch.save writes
                raise UserError(f"{path} is damaged: its checksum does not match")

    extra(arch=stored["arch"])  # adds to ENCODERS
    if stored["arch"] in ENCODERS:
        config = ENCODERS[stored["arch"]].config_type(**stored["architecture"])
    else:  # its tokenizer and its record can still be read
        config = Config(**{field.name: stored["architecture"][field.name] for field in fields(Config)})
    head = Head(*map(stored["head"].get, Head._fields))
    records = {key: stored[key] for key in ("settings", "rehearsal") if key in stored}
    if stored.keys() >= set(Pretraining._fields):
        records["pretraining"] = Pretraining(*(stored[key] for key in Pretraining._fields))
    if "resume" in stored:
        records["resume"] = Resume(**stored["resume"])
    return Checkpoint(stored["model"], stored["arch"], config, stored["tokenizer"], head, **records)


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


# From a checkpoint to a network.


def new_encoder(arch: str, config: Config) -> Encoder:
    other = extra(arch=arch)
    if arch not in ENCODERS:
        raise UserError(f"this version has no architecture {arch!r}: upgrade")
    encoder = ENCODERS[arch](config)
    return other.accepting_packings(encoder) if other else encoder


def encoder_of(checkpoint: Checkpoint, fresh: bool = False, dropout: float | None = None) -> Encoder:
    """The checkpoint's encoder, or a `fresh` one of the same shape."""
    config = checkpoint.config if dropout is None else replace(checkpoint.config, dropout=dropout)
    encoder = new_encoder(checkpoint.arch, config)
    return encoder if fresh else load_weights(encoder, checkpoint.weights, "encoder.")


def has_mlm_head(checkpoint: Checkpoint) -> bool:
    return checkpoint.weights.keys() >= {"transform.weight", "bias"}


def load_pretrained_head(network: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """The layers of a fine-tuning head that were pretrained: BERT's pooler, or ModernBERT's first two."""
    for names in (["pooler"], ["transform", "norm"]):
        if hasattr(network, names[0]) and f"{names[0]}.weight" in weights:
            for name in names:
                load_weights(getattr(network, name), weights, f"{name}.")


def load_weights(module: nn.Module, weights: Mapping[str, Tensor], prefix: str = "") -> Any:
    """Fill every weight of `module` from `weights[prefix + name]`. None is ever left as it was initialised."""
    own = module.state_dict()
    for name, weight in own.items():
        if prefix + name not in weights:
            raise UserError(f"the checkpoint lacks the weight {prefix + name}")
        if (shape := tuple(weights[prefix + name].shape)) != weight.shape:
            raise UserError(f"the checkpoint's {prefix + name} has shape {shape}, not {tuple(weight.shape)}")
    module.load_state_dict({name: weights[prefix + name] for name in own})
    return module
