"""The parts of --objective a+b+c. Each is an objectives.Objective: one of ours by name, or a user's as my.py:NAME.

Only `load` runs a user's file. It is called for what the command line names, never for what a checkpoint does.
"""

import copy
import functools
import inspect
import re
import runpy
import sys
import traceback
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Generator, Tensor

import model
import objectives
from extras.objectives.helper_files import helpers_of, importing_from
from objectives import IGNORE, OBJECTIVES, Objective, Vocabulary
from support.cli import UserError, first_line
from support.files import digest

PART = re.compile(r"(?:(?P<name>\w+)|(?P<file>.+?\.py):(?P<own>\w+))(?:\+(?=.)|$)")
Corrupt = Callable[[Tensor, Vocabulary, Generator], tuple[Tensor, Tensor]]


def repeated(ids: Tensor, vocab: Vocabulary, rng: Generator) -> tuple[Tensor, Tensor]:
    """Repeated Token Detection: nothing is corrupted. Does this token stand elsewhere in the sequence?

    It is the simplest form of predicting term frequency, which Aroca-Ouellette and Rudzicz (2020) found to help beside
    MLM. It teaches a model to match equal tokens, as tasks on pairs of sentences need.

    the cat saw the dog; labels: 1 0 0 1 0
    """
    ordered, places = ids.sort(dim=1)
    is_like_next = ordered[:, :-1] == ordered[:, 1:]
    has_twin = F.pad(is_like_next, (0, 1)) | F.pad(is_like_next, (1, 0))
    labels = torch.empty_like(ids).scatter(1, places, has_twin.long())
    return ids, labels.masked_fill(~vocab.is_text[ids], IGNORE)


REPEATED = Objective(repeated, ("single", "repeated"), lr_base=5e-5, lr=5e-5)


class Part(NamedTuple):
    name: str
    file: Path | None = None


def built_in() -> dict[str, Objective]:
    return {"repeated": REPEATED} | OBJECTIVES


def split(objective: str) -> list[Part]:
    """No parts if it is not well formed."""
    matches = list(PART.finditer(objective))
    if "".join(match[0] for match in matches) != objective:
        return []
    return [Part(match["name"]) if match["name"] else Part(match["own"], Path(match["file"])) for match in matches]


def files(objective: str) -> list[Path]:
    """A user's files, and those beside them that they import, directly or not. None of them is run."""
    own = [part.file.expanduser() for part in split(objective) if part.file]
    return own + [helper for path in own for helper in helpers_of(path)]


def load(part: Part) -> Objective:
    if part.file is None:
        if part.name not in built_in():  # as a checkpoint from another checkout may name
            raise UserError(f"this version has no objective {part.name!r}")
        return built_in()[part.name]
    path = part.file.expanduser()
    if not path.is_file():
        raise UserError(f"--objective names the file {path}, which does not exist")
    names = run_file(path.resolve(), digest(path, *helpers_of(path)))
    objective = names.get(part.name)
    if not isinstance(objective, Objective):
        found = ", ".join(name for name, value in names.items() if isinstance(value, Objective))
        advice = f"it has {found}" if found else "write NAME = Objective(function, classes, lr_base=5e-5, lr=5e-5)"
        raise UserError(f"{path} has no objectives.Objective named {part.name}: {advice}")
    if not callable(objective.corrupt):
        raise UserError(f"{path}: the first argument of {part.name} is its function")
    if not isinstance(objective.classes, tuple | list):
        advice = 'a tuple of names: several, ("one",) for a number, or () for the vocabulary'
        raise UserError(f"{path}: {part.name}'s classes are {advice}")
    return objective


@functools.cache
def run_file(path: Path, version: str) -> dict[str, Any]:
    """Its imports work in a checkout as in an installed package, by either name, and find the files beside it."""
    package = sys.modules.setdefault("plainbert", ModuleType("plainbert"))
    for module in (model, objectives):
        setattr(package, module.__name__, module)
        sys.modules[f"plainbert.{module.__name__}"] = module
    own_imports = importing_from(path, {})
    try:
        names = own_imports(runpy.run_path)(str(path), run_name="own_objective")
    except Exception as error:  # a user's code
        raise UserError(f"{path} could not be run: {describe(error, path)}") from None
    for name, value in names.items():
        if isinstance(value, Objective) and callable(value.corrupt):  # it may import when it is called
            names[name] = replace(value, corrupt=own_imports(value.corrupt))
    return names


def describe(error: Exception, path: Path) -> str:
    """With the last line of the user's file that it passed through."""
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if Path(frame.filename) == path.expanduser().resolve()]
    place = f" (line {lines[-1]})" if lines else ""
    return f"{type(error).__name__}: {first_line(error)}{place}"


def takes_rate(objective: Objective) -> bool:
    try:
        inspect.signature(objective.corrupt).bind("ids", "vocab", "rng", "rate")
    except TypeError:
        return False
    return True


def default_rate(objective: Objective) -> float | None:
    """That of its function's fourth argument."""
    defaults = [parameter.default for parameter in inspect.signature(objective.corrupt).parameters.values()]
    return defaults[3] if len(defaults) > 3 and isinstance(defaults[3], int | float) else None


def broken_rule(corrupt: Corrupt, classes: int, ids: Tensor, vocab: Vocabulary) -> str | None:
    """The rule of training that a user's objective breaks on this batch, if any. `classes` is how many it has."""
    own_ids = ids.clone()
    own_vocab = copy.deepcopy(vocab)
    result = corrupt(own_ids, own_vocab, Generator().manual_seed(0))
    if not isinstance(result, tuple | list) or len(result) != 2 or not all(isinstance(x, Tensor) for x in result):
        return "shapes: it must return two tensors, the corrupted ids and the labels"
    corrupted, labels = (tensor.clone() for tensor in result)
    for name, tensor in {"corrupted ids": corrupted, "labels": labels}.items():
        if tensor.shape != ids.shape:
            return f"shapes: its {name} have shape {tuple(tensor.shape)}, and must have the ids', {tuple(ids.shape)}"
        if tensor is labels and classes == 1:
            if not labels.is_floating_point():
                return f"shapes: with one class it predicts a number, so its labels are floats, not {labels.dtype}"
        elif tensor.dtype != torch.int64:
            return f"shapes: its {name} are {tensor.dtype}, and must be torch.int64, as .long() gives"

    tables = [name for name, value in vars(vocab).items() if isinstance(value, Tensor)]
    if not own_ids.equal(ids) or not all(getattr(own_vocab, name).equal(getattr(vocab, name)) for name in tables):
        return "purity: it changed an argument in place; work on a copy, such as ids.clone()"
    again = corrupt(own_ids, own_vocab, Generator().manual_seed(0))
    if not (again[0].equal(corrupted) and again[1].nan_to_num().equal(labels.nan_to_num())):
        return "purity: the same arguments gave another result; keep no state, and draw only with generator=rng"

    special = ~vocab.is_text[ids]
    if (corrupted != ids)[special].any():
        return "special tokens: it changed one, or padding; leave ids as they are where vocab.is_text[ids] is false"
    is_scored = (labels != IGNORE) & ~labels.isnan()
    if is_scored[special].any():
        unscored = "NaN" if classes == 1 else "IGNORE"
        return f"special tokens: it scored one, or padding; the label is {unscored} where vocab.is_text[ids] is false"
    written = corrupted[(corrupted != ids) & (corrupted != vocab.mask_id)]
    if len(foreign := written[~torch.isin(written, vocab.text_ids)]):
        return f"special tokens: it wrote id {int(foreign[0])}; write only vocab.mask_id or one of vocab.text_ids"

    scored = labels[is_scored]
    count = classes or len(vocab.is_text)
    if classes != 1 and len(outside := scored[(scored < 0) | (scored >= count)]):
        return f"label range: it gave the label {int(outside[0])}; labels run from 0 to {count - 1}, or are IGNORE"
    return None
