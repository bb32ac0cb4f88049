"""The modules that a user's objective imports from its own folder: finding them, and keeping folders apart."""

import ast
import contextlib
import functools
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

OURS = {"model", "objectives", "data", "train", "finetune", "support", "extras", "tools"}


def sources_of(module: str, script: Path) -> list[Path]:
    """Its file beside the user's `script`, or all those of its package. In a copy of plainbert, ours stay ours."""
    name = module.partition(".")[0]
    folder = script.parent
    is_a_copy = (folder / "support/identity.py").exists()
    if not name.isidentifier() or name == "plainbert" or (name in OURS and (is_a_copy or name == script.stem)):
        return []
    if name in OURS and not (folder / name / "__init__.py").exists():  # data/ is most often a folder of data
        return sorted(folder.glob(f"{name}.py"))
    return sorted([*folder.glob(f"{name}.py"), *folder.glob(f"{name}/**/*.py")])


def helpers_of(path: Path) -> list[Path]:
    """By the import statements of `path`, and of its helpers in turn."""
    found = [path.resolve()]
    for file in found:
        with contextlib.suppress(OSError, SyntaxError, ValueError):  # running it will say what is wrong
            for node in ast.walk(ast.parse(file.read_bytes())):
                modules = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
                if isinstance(node, ast.ImportFrom) and node.module and not node.level:
                    modules = [node.module]
                for module in modules:
                    found += [source for source in sources_of(module, found[0]) if source not in found]
    return found[1:]


@contextlib.contextmanager
def importing_from(script: Path, loaded: dict[str, ModuleType]) -> Iterator[None]:
    """Inside, imports find the modules beside `script`, also those that are named as one of ours is.

    Outside, its modules are kept in `loaded`, where no other file finds them.
    """
    hidden = {name: sys.modules.pop(name) for name in shadowed_by(script) if name in sys.modules}
    before = set(sys.modules)
    sys.modules.update(loaded)
    sys.path.insert(0, str(script.parent))
    try:
        yield
    finally:
        sys.path.remove(str(script.parent))
        for name in sys.modules.keys() - before:
            if name in loaded or sources_of(name, script):
                loaded[name] = sys.modules.pop(name)
        sys.modules.update(hidden)


@functools.cache
def shadowed_by(script: Path) -> list[str]:
    """Those of our modules whose names a file beside `script` has too."""
    taken = {name for name in OURS if sources_of(name, script)}
    return [name for name in sys.modules if name.partition(".")[0] in taken]
