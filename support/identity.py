"""Is it the same work, and where does it go? Whatever resumes, reuses or averages work asks here.

Work is the same if its settings, the contents of its inputs and its code are. The code counts by its stage's version,
and by a hash of each source file that a user has edited. So an upgrade redoes nothing unless it changes a result, and
an edit always shows. Comments, docstrings and layout are no part of a file's hash.

shipped.json has the hashes of the unedited files. `python -m support.identity` writes it anew, for a change that is to
ship. Do not run that for an experiment, whose results would then pass for those of the shipped code.
"""

import ast
import functools
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from support import files
from support.cli import Flags, UserError, flag, show_value

ROOT = Path(__file__).parents[1]
SHIPPED = ROOT / "support/shipped.json"

# A stage's version is raised whenever its results change: tests/promises/test_golden.py fails until it is.
VERSIONS = {"pretraining": 1, "fast pretraining": 2, "fine-tuning": 2, "probe": 2}

# A stage runs its own sources, and those that are no stage's own: model.py, support/ and the rest of extras/.
OWN_SOURCES = {
    "pretraining": ("train.py", "data.py", "objectives.py", "extras/pretraining/", "extras/objectives/"),
    "fine-tuning": ("finetune.py", "extras/finetuning/", "extras/readers/"),
    "probe": ("tools/probe.py", "extras/finetuning/", "extras/readers/"),
}

Code = dict[str, str]  # the "version", and the hash of each edited file by its name
Inputs = dict[str, str | None]  # hashes, by the name that a message gives each input


class Identity(NamedTuple):
    settings: Flags  # those that change the result
    inputs: Inputs
    code: Code


def differences(was: Identity, now: Identity) -> list[str]:
    """A phrase for each thing that keeps two pieces of work from being the same."""
    found = []
    for name in changed(was.settings, now.settings):
        title = flag(name) if name.isidentifier() else name
        found.append(f"{title} {show_value(now.settings.get(name))} (was {show_value(was.settings.get(name))})")
    return found + [f"another {name}" for name in changed(was.inputs, now.inputs) + changed(was.code, now.code)]


def changed(was: Flags, now: Flags) -> list[str]:
    return [name for name in was | now if was.get(name) != now.get(name)]


def place_for(now: Identity, stored: Mapping[Path, Identity], usual: Path, allow_edits: bool = False) -> Path:
    """Where work goes: to the first of `stored` that holds it, or else to the `usual` place, with a hash if need be."""
    same = [path for path, was in stored.items() if not differences(was, now)]
    if allow_edits and not same:
        same = [path for path, was in stored.items() if not differences(with_edits_of(now, was), now)]
        if len(same) > 1:
            raise UserError(f"--allow-edits could mean {' or '.join(map(str, same))}: move the others away")
    while not same and usual in stored:
        usual = usual.with_name(f"{usual.name}-{files.digest(now)[:6]}")
    return same[0] if same else usual


def with_edits_of(now: Identity, was: Identity) -> Identity:
    return was._replace(code=now.code | {name: was.code[name] for name in was.code.keys() & {"version"}})


# The code.


def code_of(stage: str, own_files: Iterable[Path] = ()) -> Code:
    """As it is now. `own_files` are a user's objective and the files that it imports."""
    own = OWN_SOURCES[stage.removeprefix("fast ")]
    others = tuple(source for sources in OWN_SOURCES.values() for source in sources if source not in own)
    edited = {name: hash for name, hash in todays_edits().items() if not name.startswith(others)}
    return {"version": str(VERSIONS[stage]), **edited, **own_hashes(own_files)}


def pretraining_code(recipe: str, own_files: Iterable[Path] = ()) -> Code:
    """A new version of the fast recipe leaves the paper's runs as they are."""
    return code_of("fast pretraining" if recipe == "fast" else "pretraining", own_files)


@functools.cache
def todays_edits() -> Code:
    """The sources that are not as they were shipped. They are read once, as the running code was."""
    shipped = files.read_json(SHIPPED)
    touched = {name: text for name, text in sources().items() if shipped["bytes"].get(name) != bytes_hash(text)}
    hashes = {name: syntax_hash(text) for name, text in touched.items()}  # parsing every file would slow each launch
    return {name: hash for name, hash in hashes.items() if shipped["syntax"].get(name) != hash}


def sources() -> dict[str, bytes]:
    """A file that a user has put at the top counts if a source imports it. An editor's hidden copies do not."""
    paths = [ROOT / name for name in ("model.py", "objectives.py", "data.py", "train.py", "finetune.py")]
    paths += sorted([*ROOT.glob("support/**/*.py"), *ROOT.glob("extras/**/*.py"), *ROOT.glob("tools/probe.py")])
    found = {}
    for path in paths:
        name = path.relative_to(ROOT).as_posix()
        if name not in found and "/." not in name:
            found[name] = path.read_bytes()
            imported = re.findall(r"\n *(?:from|import) (\w+)", "\n" + found[name].decode(errors="replace"))
            paths += [one for module in imported if (one := ROOT / f"{module}.py").exists()]
    return found


def todays_hashes() -> dict[str, Code]:
    """As shipped.json has them."""
    return {
        "bytes": {name: bytes_hash(text) for name, text in sources().items()},
        "syntax": {name: syntax_hash(text) for name, text in sources().items()},
    }


def edits(code: Code) -> Code:
    return {name: hash for name, hash in code.items() if name != "version"}


def own_hashes(paths: Iterable[Path]) -> Code:
    """By name alone, so that the files may move. Two files of one name share an entry."""
    found: Code = {}
    for path in paths:
        name = f"{path.name} of --objective"
        found[name] = found.get(name, "") + syntax_hash(path.read_bytes())
    return found


def syntax_hash(text: bytes) -> str:
    try:
        return files.digest(outline(ast.parse(text)))
    except (SyntaxError, ValueError):  # running the file will say what is wrong with it
        return bytes_hash(text)


def bytes_hash(text: bytes) -> str:
    return files.digest(text.hex())


def outline(node: object) -> object:
    """A syntax tree as lists, without its docstrings. Unlike ast.dump, this is the same in every version of Python."""
    if isinstance(node, list):
        return [outline(item) for item in node if not is_docstring(item)]
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if isinstance(node, ast.JoinedStr):  # some versions of Python put empty strings among the parts
        return ["JoinedStr", *(part for part in map(outline, node.values) if part != "''")]
    if isinstance(node, ast.AST):  # later versions add fields, which are empty in code that runs on all
        fields = [[name, outline(value)] for name, value in ast.iter_fields(node) if value not in (None, [])]
        return [type(node).__name__, *fields]
    return node


def is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant) and isinstance(node.value.value, str)


if __name__ == "__main__":
    files.write_json(SHIPPED, todays_hashes())
