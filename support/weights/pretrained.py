"""Finding the weights that --ckpt, --init or --teacher names."""

import dataclasses
from pathlib import Path

from support import hub
from support.cli import UserError, note
from support.corpus import tokenizer_files
from support.files import digest, read_json
from support.weights import checkpoint, importing
from support.weights.checkpoint import Checkpoint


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
        raise UserError(
            f"no checkpoint {name}, here or under runs/: give a file, a model folder or a namespace/name id"
        )
    newest, *older = sorted(held, key=lambda path: -path.stat().st_mtime_ns)
    others = f", the newest of {len(held)}. To take another, name it: {', '.join(map(str, older[:5]))}" if older else ""
    note(f"{name} is {newest}{others}")
    return newest


def download(repo: str) -> Path:
    """The small files come first, so that a model that cannot be imported is refused before its weights are fetched."""
    advice = "Give a checkpoint file or a local model folder"
    folder = hub.fetch(repo, "model", ["config.json", "modules.json", *tokenizer_files.FILES], advice)
    if not (folder / "config.json").exists():
        return folder
    importing.read_config(read_json(folder / "config.json"), repo)
    tokenizer_files.check(folder)
    for name in importing.WEIGHT_FILES:  # a model may hold its weights in several forms, of which one will do
        if (hub.fetch(repo, "model", [name], advice) / name).exists():
            return hub.fetch(repo, "model", importing.weight_files(folder), advice)
    return folder


def load(name: str) -> Checkpoint:
    """The checkpoint, with its path and a hash of its files."""
    path = find(name)
    if path and path.is_file():
        return dataclasses.replace(checkpoint.read(path), path=path, hash=digest(path))
    folder = path or download(name)
    weights = importing.weight_files(folder)
    if not (folder / "config.json").exists() or not weights:
        raise UserError(f"{name} is not a model folder: it needs config.json, weights and a tokenizer")
    imported = importing.read(folder, name)
    files = ["config.json", *weights, *tokenizer_files.check(folder)]
    return dataclasses.replace(imported, path=path, hash=digest(*(folder / file for file in files)))
