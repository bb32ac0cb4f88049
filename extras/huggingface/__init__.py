"""Hugging Face models in and out, without transformers. This file finds a model's files, and reads them."""

import dataclasses
from pathlib import Path

from extras import other_tokenizers
from extras.huggingface import importing
from support import hub
from support.checkpoint import Checkpoint
from support.cli import UserError
from support.files import digest, read_json


def load(name: str, path: Path | None) -> Checkpoint:
    """From the folder `path`, or else from the Hub. It has that path and a hash of its files."""
    folder = path or download(name)
    weights = importing.weight_files(folder)
    if not (folder / "config.json").exists() or not weights:
        raise UserError(f"{name} is not a model folder: it needs config.json, weights and a tokenizer")
    imported = importing.read(folder, name)
    files = ["config.json", *weights, *other_tokenizers.check(folder)]
    return dataclasses.replace(imported, path=path, hash=digest(*(folder / file for file in files)))


def download(repo: str) -> Path:
    """The small files come first, so that a model that cannot be imported is refused before its weights are fetched."""
    advice = "Give a checkpoint file or a local model folder"
    folder = hub.fetch(repo, "model", ["config.json", "modules.json", *other_tokenizers.FILES], advice)
    if not (folder / "config.json").exists():
        return folder
    importing.read_config(read_json(folder / "config.json"), repo)
    other_tokenizers.check(folder)
    for name in importing.WEIGHT_FILES:  # a model may hold its weights in several forms, of which one will do
        if (hub.fetch(repo, "model", [name], advice) / name).exists():
            return hub.fetch(repo, "model", importing.weight_files(folder), advice)
    return folder
