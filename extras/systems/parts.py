"""The parts of --objective a+b+c. Each is an objectives.Objective: one of ours by name, or a user's as my.py:NAME.

Only `load` runs a user's file. It is called for what the command line names, never for what a checkpoint does.
"""

import functools
import inspect
import re
import runpy
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import model
import objectives
from extras.systems.repeated import REPEATED
from objectives import OBJECTIVES, Objective
from support.cli import UserError, first_line
from support.files import digest

PART = re.compile(r"(?:(?P<name>\w+)|(?P<file>.+?\.py):(?P<own>\w+))(?:\+(?=.)|$)")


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


def title(objective: str) -> str:
    """Without folders, so that a run stays the same run wherever its file is: ideas/my.py:NAME is my.py:NAME."""
    return "+".join(f"{file.name}:{name}" if file else name for name, file in split(objective)) or objective


def files(objective: str) -> list[Path]:
    return [part.file.expanduser() for part in split(objective) if part.file]


def load(part: Part) -> Objective:
    if part.file is None:
        if part.name not in built_in():  # as a checkpoint from another checkout may name
            raise UserError(f"this version has no objective {part.name!r}")
        return built_in()[part.name]
    path = part.file.expanduser()
    if not path.is_file():
        raise UserError(f"--objective names the file {path}, which does not exist")
    names = run_file(path.resolve(), digest(path))
    objective = names.get(part.name)
    if not isinstance(objective, Objective):
        found = ", ".join(name for name, value in names.items() if isinstance(value, Objective))
        advice = f"it has {found}" if found else "write NAME = Objective(function, classes, lr_base=5e-5, lr=5e-5)"
        raise UserError(f"{path} has no objectives.Objective named {part.name}: {advice}")
    if not callable(objective.corrupt):
        raise UserError(f"{path}: the first argument of {part.name} is its function")
    if not isinstance(objective.classes, tuple | list) or len(objective.classes) == 1:
        raise UserError(
            f"{path}: the classes of {part.name} are a tuple of two or more names, or () for the vocabulary"
        )
    return objective


@functools.cache
def run_file(path: Path, version: str) -> dict[str, Any]:
    """Its imports work in a checkout as in an installed package, by either name, and find the files beside it."""
    package = sys.modules.setdefault("plainbert", ModuleType("plainbert"))
    for module in (model, objectives):
        setattr(package, module.__name__, module)
        sys.modules[f"plainbert.{module.__name__}"] = module
    sys.path.append(str(path.parent))
    try:
        return runpy.run_path(str(path), run_name="own_objective")
    except Exception as error:  # a user's code
        raise UserError(f"{path} could not be run: {describe(error, path)}") from None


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
