"""Imports run one way, but for one door in each command. Imports inside functions count too."""

import ast
import graphlib

from helpers import ROOT

HEIGHT = {"model": 0, "objectives": 0, "support": 1, "data": 2, "train": 3, "finetune": 3, "extras": 4, "tools": 5}
FOLDERS = ["support", "extras", "tools"]
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in [*ROOT.glob("*.py"), *(path for folder in FOLDERS for path in (ROOT / folder).rglob("*.py"))]
}


def imports_of(module, nodes):
    """Ours, among these statements."""
    names = set()
    for node in nodes(ast.parse(FILES[module].read_text())):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            members = [f"{node.module}.{alias.name}" for alias in node.names]
            names |= {member if member in FILES else node.module for member in members}
    return {name for name in names if name.partition(".")[0] in FILES}


def height(module):
    return HEIGHT[module.partition(".")[0]]


def test_the_top_holds_the_five_files_alone_and_support_is_flat():
    assert all(module.count(".") <= 1 for module in FILES if module.startswith("support"))
    assert sorted(path.stem for path in ROOT.glob("*.py")) == ["data", "finetune", "model", "objectives", "train"]


DOORS = {
    "train": "extras.pretraining.command",
    "finetune": "extras.finetuning.command",
    "data": "extras.readers.own_text",
}


def without_doors(module):
    """With the packages that hold what it imports, since importing runs their __init__ too."""
    imported = imports_of(module, ast.walk) - {DOORS.get(module)}
    packages = {name.rsplit(".", up)[0] for name in imported for up in (1, 2)}
    return imported | {name for name in packages if name in FILES and not f"{module}.".startswith(f"{name}.")}


def test_each_command_has_one_door_which_opens_only_when_it_is_needed():
    for module, door in DOORS.items():
        assert imports_of(module, ast.walk) - imports_of(module, ast.iter_child_nodes) == {door}
        assert FILES[module].read_text().count("from extras") == 1


def test_all_other_imports_run_one_way():
    for module in FILES:
        for imported in without_doors(module):
            is_a_sibling = "." in imported + module and height(imported) == height(module)
            assert height(imported) < height(module) or is_a_sibling, f"{module} imports {imported}"


def test_no_files_import_each_other_in_a_circle_but_through_a_door():
    graph = {module: without_doors(module) for module in FILES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(FILES)
