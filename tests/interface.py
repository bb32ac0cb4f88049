"""A checkout's public interface as JSON: python tests/interface.py CHECKOUT > tests/fixtures/interface-N.json"""

import dataclasses
import importlib
import inspect
import json
import sys

TOOLS = [f"tools.{name}" for name in ("bench", "compare", "demo", "download", "explain", "export", "probe")]
COMMANDS = ["data", "train", "finetune", *TOOLS]
SUBCLASSING = {
    "extras.system": ["System", "MaskedBatch", "count_scored", "mean_losses", "sentence_starts"],
    "support.seams.task": ["Task", "Batch", "Inputs", "Scored", "count_scored"],
    "extras.systems": ["SYSTEMS"],
    "extras.encoders": ["ENCODERS"],
}


def shown(default):
    """In no order, where it is a collection."""
    if default in (inspect.Parameter.empty, dataclasses.MISSING):
        return "required"
    return repr(sorted(default) if isinstance(default, tuple | frozenset) else default)


def parameters(function):
    found = inspect.signature(function).parameters.values()
    return [[parameter.name, parameter.kind.name, shown(parameter.default)] for parameter in found]


def flags():
    return {
        f"{command} {field.name}": {
            "default": shown(field.default),
            "choices": sorted(field.metadata.get("choices", [])),
            "form": [field.metadata.get("nargs"), "positional" in field.metadata, "action" in field.metadata],
        }
        for command in COMMANDS
        for field in dataclasses.fields(importlib.import_module(command).Settings)
    }


def is_ours(value):
    return inspect.isroutine(value) and not str(getattr(value, "__module__", None)).startswith(("torch", "None"))


def names():
    """Each public name, method and attribute with its parameters, and each key of a public table."""
    public = {name: importlib.import_module(name).__all__ for name in ["model", "objectives", *COMMANDS]}
    found = {}
    for module, exported in (public | SUBCLASSING).items():
        for name in exported:
            value = getattr(importlib.import_module(module), name)
            found[f"{module}.{name}"] = parameters(value) if callable(value) else []
            if isinstance(value, dict):
                found |= {f"{module}.{name}[{key}]": [] for key in value}
            if inspect.isclass(value):
                for member, method in inspect.getmembers(value):
                    if member[0] != "_" and (is_ours(method) or not callable(method)):
                        found[f"{module}.{name}.{member}"] = parameters(method) if callable(method) else []
    return found


if __name__ == "__main__":
    sys.path.insert(0, sys.argv[1])
    sections = []
    for title, entries in {"flags": flags(), "names": names()}.items():
        lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
        sections.append(f'"{title}": {{\n{lines}\n}}')
    print("{" + ",\n".join(sections) + "}")
