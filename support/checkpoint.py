"""Checkpoints: typed in memory, and on disk one file of tensors and plain values, written whole or not at all."""

import contextlib
import pickle
import zipfile
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from model import Config, Encoder, Network
from objectives import OBJECTIVES
from support import files, fingerprint, hub, identity, upgrade
from support.cli import BeyondThePaper, Flags, UserError, first_line, listed, note
from support.defaults import Defaults
from support.files import Record

FORMAT = 1
Weights = dict[str, Tensor]
Encoders = Mapping[str, type[Encoder]]  # by the name that a checkpoint stores
BERT: Encoders = {"bert": Encoder}
Module = TypeVar("Module", bound=nn.Module)


class Head(NamedTuple):
    """What the weights outside the encoder are for. All but the kind is known only after fine-tuning."""

    kind: str | None  # a pretraining objective, sequence, span or token
    task: str | None = None
    labels: list[str] | None = None
    pooling: str | None = None
    max_length: int | None = None
    multi_label: bool | None = None
    texts: int | None = None  # in an example: 1, or 2 for pairs
    max_answer: int | None = None  # in tokens


class Pretraining(NamedTuple):
    """What a run trained on, and how far it got."""

    inputs: identity.Inputs
    corpus: list[str]  # the sources
    hardware: str
    day: int
    step: int
    epoch: float
    tokens: int
    seconds: float


class Resume(NamedTuple):
    optimizer: Record
    log_bytes: int
    days: list[int]  # whose files are written from this one


@dataclass(frozen=True)
class Checkpoint:
    weights: Weights
    arch: str
    config: Config
    tokenizer: str  # the text of its tokenizer.json
    head: Head
    defaults: Defaults
    settings: Flags = field(default_factory=dict)  # of the command that trained it
    code: identity.Code = field(default_factory=dict)  # of that command
    earlier_code: list[Record] = field(default_factory=list)  # and of its first steps, after --allow-edits
    outputs: fingerprint.Outputs = field(default_factory=dict)  # none in a published model or an old checkpoint
    rehearsal: bool = False
    pretraining: Pretraining | None = None  # in a run's files
    resume: Resume | None = None  # in last.pt
    # Where it was found. Neither is stored.
    path: Path | None = None  # None for the Hub
    hash: str = ""

    def with_weights_of(self, network: nn.Module) -> "Checkpoint":
        """Weights that the network has no place for stay, such as a pooler that only fine-tuning uses."""
        trained = {name: weight.cpu() for name, weight in network.state_dict().items()}
        return replace(self, weights=self.weights | trained).with_outputs_of(network)

    def with_outputs_of(self, network: nn.Module) -> "Checkpoint":
        with contextlib.suppress(Exception):  # an edited network may run only on a GPU, and must still be saved
            return replace(self, outputs=self.outputs_of(network))
        return self

    def outputs_of(self, network: nn.Module) -> fingerprint.Outputs:
        """With the checkpoint's weights."""
        assert isinstance(network, Network)
        return fingerprint.outputs_of(network, self.weights, self.head.kind, self.defaults.length)

    def network_edits(self, code: identity.Code) -> identity.Code:
        """Those that may touch its network. Only a checkpoint that has no `outputs` goes by them."""
        sources = ("model.py",) if self.arch == "bert" else ("model.py", "extras/encoders/")
        return {name: hash for name, hash in code.items() if name.startswith(sources)}

    def stored(self) -> Record:
        stored = {
            "format": FORMAT,
            "model": self.weights,
            "arch": self.arch,
            "architecture": asdict(self.config),
            "tokenizer": self.tokenizer,
            "head": {key: value for key, value in self.head._asdict().items() if key == "kind" or value is not None},
            "defaults": self.defaults._asdict(),
            "settings": self.settings,
            "code": self.code,
            "earlier_code": self.earlier_code,
            "outputs": self.outputs,
            "rehearsal": self.rehearsal,
        }
        if self.pretraining:
            stored |= self.pretraining._asdict()
        if self.resume:
            stored["resume"] = self.resume._asdict()
        return stored


def write(path: Path, checkpoint: Checkpoint) -> None:
    write_tensors(path, checkpoint.stored())


def write_tensors(path: Path, stored: Record) -> None:
    with files.replacing(path) as file:
        torch.save(stored, file)


def load_paper_model(name: str) -> Checkpoint:
    """What --ckpt names, if train.py made it as in the paper: with no flag beyond that, and at size small or more."""
    path = find(name)
    if path and path.is_file():
        found = read(path)
        is_plain = found.defaults.pooling == "cls" and not found.defaults.init_fast_lr  # as --recipe paper leaves them
        is_pretrained = found.arch == "bert" and found.head.kind in OBJECTIVES and "pooler.weight" not in found.weights
        if is_plain and is_pretrained and found.defaults.is_papers:
            return replace(found, path=path, hash=files.digest(path))
    raise BeyondThePaper(f"{name} is not one of the paper's models, so it needs extras/")


def announce(name: str, found: Checkpoint, encoders: Encoders = BERT) -> None:
    """Which file a bare name has led to, and whether the encoder that is here is the one that was trained."""
    if found.path and found.path != Path(name):
        note(f"{name} is {found.path}")
    edited = listed(identity.changed(found.network_edits(found.code), found.network_edits(identity.todays_edits())))
    if edited and not found.outputs:
        note(f"{name} was trained with another {edited}, so its weights may not suit the network that is here")
    elif edited and not fingerprint.agree(
        found.outputs, found.outputs_of(Network(encoder_of(found, encoders=encoders)))
    ):
        note(
            f"{name} was trained with another {edited}, and its weights give other outputs in the encoder that is here"
        )


def find(name: str) -> Path | None:
    """A file, a Hugging Face folder, or a bare name that a folder under runs/ holds. None means a Hub id."""
    path = Path(name)
    if path.is_dir() and (days := list(path.glob("day*.pt"))):
        last = max(days, key=lambda day: (len(day.name), day.name))
        raise UserError(f"{name} is a run folder: name a file in it, such as {last}")
    if path.exists():
        return path
    if hub.is_hub_id(name) and not name.startswith("runs/"):
        return None
    found = under_runs(name) if path.name == name else None
    if not found:
        raise UserError(f"no checkpoint {name}, here or under runs/: give a file, a model folder or a Hub id")
    return found


def under_runs(name: str) -> Path | None:
    """The file of that name in the one real run that has it. With no real run, the newest rehearsal's."""
    paths = sorted(run / name for run in Path("runs").glob("*") if (run / name).is_file())
    real = [path for path in paths if not is_rehearsal(path)]
    if len(real) > 1:
        raise UserError(f"{len(real)} runs have a {name}. Name one of them: {', '.join(map(str, real))}")
    return max(real or paths, key=lambda path: path.stat().st_mtime_ns, default=None)


def is_rehearsal(path: Path) -> bool:
    stored = read_tensors(path, mapped=True)
    files.check_format(stored, FORMAT, path)
    return bool(stored.get("rehearsal"))


def read(path: Path, encoders: Encoders = BERT) -> Checkpoint:
    stored = read_tensors(path)
    files.check_format(stored, FORMAT, path)
    for key in ("model", "arch", "architecture", "tokenizer", "head"):
        if key not in stored:
            raise UserError(f"{path} is not a whole checkpoint: it has no {key!r}")
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():  # torch.load does not check the sums that torch.save writes
                raise UserError(f"{path} is damaged: its checksum does not match")

    stored = upgrade.checkpoint(stored)
    config_type = encoders.get(stored["arch"], Encoder).config_type  # of an unknown encoder, the rest can still be read
    known = {field.name for field in fields(config_type)}  # an edit that is undone may have added others
    config = config_type(**{name: value for name, value in stored["architecture"].items() if name in known})
    head = Head(*map(stored["head"].get, Head._fields))
    records: Record = {
        key: stored[key] for key in stored.keys() & {"settings", "code", "earlier_code", "outputs", "rehearsal"}
    }
    if stored.keys() >= set(Pretraining._fields):
        records["pretraining"] = Pretraining(*(stored[key] for key in Pretraining._fields))
    if "resume" in stored:
        records["resume"] = Resume(**stored["resume"])
    defaults = upgrade.defaults(stored, stored["arch"], config, head.pooling)
    return Checkpoint(stored["model"], stored["arch"], config, stored["tokenizer"], head, defaults, **records)


def read_tensors(path: Path, mapped: bool = False) -> Record:
    """If `mapped`, the tensors are read only when they are used."""
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=mapped)
    except pickle.UnpicklingError as error:
        if "GLOBAL" in str(error):
            raise UserError(f"{path} holds Python objects, which could run code when loaded; it is refused") from None
        raise UserError(f"{path} is damaged, or is not a checkpoint") from None
    except (FileNotFoundError, PermissionError, IsADirectoryError, MemoryError):
        raise
    except Exception as error:  # a damaged file fails in many ways
        raise UserError(f"{path} is truncated or damaged, or is not a checkpoint ({first_line(error)[:60]})") from None


# From a checkpoint to a network.


def encoder_of(
    checkpoint: Checkpoint, fresh: bool = False, dropout: float | None = None, encoders: Encoders = BERT
) -> Encoder:
    """The checkpoint's encoder, or a `fresh` one of the same shape."""
    if checkpoint.arch not in encoders:
        raise UserError(f"this version has no architecture {checkpoint.arch!r}: upgrade")
    config = checkpoint.config if dropout is None else replace(checkpoint.config, dropout=dropout)
    encoder = encoders[checkpoint.arch](config)
    return encoder if fresh else load_weights(encoder, checkpoint.weights, "encoder.")


def load_weights(module: Module, weights: Mapping[str, Tensor], prefix: str = "") -> Module:
    """Fill every weight of `module` from `weights[prefix + name]`. None is ever left as it was initialised."""
    own = module.state_dict()
    for name, weight in own.items():
        if prefix + name not in weights:
            raise UserError(f"the checkpoint lacks the weight {prefix + name}")
        if (shape := tuple(weights[prefix + name].shape)) != weight.shape:
            raise UserError(f"the checkpoint's {prefix + name} has shape {shape}, not {tuple(weight.shape)}")
    module.load_state_dict({name: weights[prefix + name] for name in own})
    return module
