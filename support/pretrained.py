"""Finding the weights that --ckpt or --init names, and matching a fine-tuned head to a task."""

from collections.abc import Sequence
from pathlib import Path

from torch import Tensor

from support import checkpoint, hub, huggingface
from support.benchmarks import label_key
from support.checkpoint import Checkpoint
from support.cli import UserError, note
from support.files import digest

LEFT_BEHIND = {  # of the objectives that train a second network
    "bart": "only its encoder is fine-tuned, not its decoder",
    "electra": "only its discriminator is fine-tuned, not its generator",
}


def find(name: str) -> Path | None:
    """A file, a Hugging Face folder, or a bare name that one folder under runs/ holds. None means a Hub id."""
    path = Path(name)
    if path.is_dir() and (days := sorted(path.glob("day*.pt"))):
        raise UserError(f"{name} is a run folder: name a file in it, such as {days[-1]}")
    if path.exists():
        return path
    if hub.is_hub_id(name) and not name.startswith("runs/"):
        return None
    held = sorted(run / name for run in Path("runs").glob("*") if (run / name).is_file()) if path.name == name else []
    if len(held) > 1:
        raise UserError(f"several runs have a {name}; name one of {', '.join(map(str, held))}")
    if not held:
        raise UserError(
            f"no checkpoint {name}, here or under runs/: give a file, a model folder or a namespace/name id"
        )
    note(f"{name} is {held[0]}")
    return held[0]


def load(name: str) -> Checkpoint:
    """The checkpoint, with its `path` (None for the Hub) and a `hash` of its files."""
    path = find(name)
    if path and path.is_file():
        return {**checkpoint.read(path), "path": path, "hash": digest(path)}
    folder = path or hub.fetch(name, "model", huggingface.pick_files, "Give a checkpoint file or a local model folder")
    files = huggingface.pick_files([file.name for file in folder.iterdir()])
    if not files:
        raise UserError(f"{name} is not a model folder: it needs config.json, weights and a tokenizer")
    return {**huggingface.read(folder, files), "path": path, "hash": digest(*(folder / file for file in files))}


def advise(source: Checkpoint, has_lr: bool) -> None:
    """Say what is unusual about fine-tuning this checkpoint."""
    if (kind := source["head"]["kind"]) in LEFT_BEHIND:
        note(f"{kind}: {LEFT_BEHIND[kind]}")
    if source.get("settings", {}).get("recipe") == "fast" and not has_lr:
        note("--recipe fast leaves large weights, which the paper's --lr hardly moves: try 1e-3 at size tiny")


def weights_for(source: Checkpoint, task: str, classes: Sequence[str], aloud: bool = False) -> dict[str, Tensor]:
    """A fine-tuned model's weights, with its outputs put in the order of `classes`."""
    head, weights = source["head"], dict(source["model"])
    if head["kind"] != ("span" if task == "squad" else "sequence"):
        raise UserError(f"--eval-only needs a model fine-tuned for {task}, and this one has no such head")
    if task == "squad":
        return weights
    theirs, ours = [label_key(name) for name in head["labels"]], [label_key(name) for name in classes]
    is_unnamed = theirs in ([f"{stem}{i}" for i in range(len(theirs))] for stem in ("label_", ""))
    if ours and sorted(theirs) == sorted(ours):
        order = [theirs.index(name) for name in ours]
        return weights | {name: weights[name][order] for name in ("output.weight", "output.bias")}
    if len(theirs) != (len(ours) or 1) or (ours and not is_unnamed):
        raise UserError(
            f"the model predicts {', '.join(head['labels'])}, but {task} has {', '.join(classes) or 'a score'}"
        )
    if ours and aloud:
        note(f"the model does not name its classes, so they are taken to be {', '.join(classes)}, in that order")
    return weights
