"""Imports run one way: between folders, and between the files of a folder."""

import ast
import graphlib

from helpers import ROOT

# Each may import only from itself and from those on earlier lines. A folder does not include the folders in it.
LAYERS = [
    ["model", "objectives", "launcher"],
    ["support", "extras.encoders"],
    ["support.corpus"],
    ["data", "support.weights"],
    ["support.seams"],
    ["extras.systems", "extras.kinds", "support.finetuning"],
    ["extras", "support.pretraining"],
    ["train", "finetune"],
    ["tools", "tools.bench", "tools.explain", "tools.probe"],
    ["tools.compare"],
]
HEIGHT = {part: height for height, parts in enumerate(LAYERS) for part in parts}
FOLDERS = ["support", "extras", "tools", "launcher"]
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in [*ROOT.glob("*.py"), *(path for folder in FOLDERS for path in (ROOT / folder).rglob("*.py"))]
}


def imports_of(module):
    """Ours, wherever in the file they stand."""
    names = set()
    for node in ast.walk(ast.parse(FILES[module].read_text())):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            members = [f"{node.module}.{alias.name}" for alias in node.names]
            names |= {member if member in FILES else node.module for member in members}
    ours = {name for name in names if name.partition(".")[0] in FILES}
    assert ours <= FILES.keys(), f"{module} imports a module by a former name"
    return ours


def part_of(module):
    return ".".join(FILES[module].parent.relative_to(ROOT).parts) or module


def test_the_top_holds_the_five_files_alone():
    assert sorted(path.stem for path in ROOT.glob("*.py")) == ["data", "finetune", "model", "objectives", "train"]


def test_each_folder_imports_only_from_those_below_it():
    for module in FILES:
        for imported in imports_of(module):
            own, other = part_of(module), part_of(imported)
            assert own == other or HEIGHT[other] < HEIGHT[own], f"{module} imports {imported}"


def test_no_files_import_each_other_in_a_circle():
    graph = {module: imports_of(module) for module in FILES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(FILES)
