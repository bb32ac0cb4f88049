"""The paper's path is the five files and a flat support/. Imports run one way: tools, then extras, then that path."""

import ast
import dataclasses
import graphlib

from helpers import ROOT

import data
import finetune
import train
from support import EXTRAS

HEIGHT = {"extras": 1, "tools": 2}  # and 0 for the paper's path
RELEASED_NAMES = {"support.corpus", "support.seams", "support.weights"}  # for users' subclasses alone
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


def height(module):
    return HEIGHT.get(module.partition(".")[0], 0)


def test_the_top_holds_the_five_files_alone_and_support_is_flat():
    assert all(module.count(".") <= 1 for module in FILES if module.startswith("support"))
    assert sorted(path.stem for path in ROOT.glob("*.py")) == ["data", "finetune", "model", "objectives", "train"]


def test_imports_run_one_way():
    for module in FILES:
        for imported in imports_of(module):
            assert imported not in RELEASED_NAMES, f"{module} imports {imported}"
            if (module, imported) != ("support.seams", "extras.system"):  # the released name of that extra
                assert height(imported) <= height(module), f"{module} imports {imported}"
            assert height(module) > 0 or imported not in ("train", "finetune"), f"{module} imports {imported}"


def test_the_papers_path_hides_no_import_of_ours_in_a_function():
    for module in (module for module in FILES if height(module) == 0):
        functions = [
            node for node in ast.walk(ast.parse(FILES[module].read_text())) if isinstance(node, ast.FunctionDef)
        ]
        for node in (node for function in functions for node in ast.walk(function)):
            if isinstance(node, ast.Import | ast.ImportFrom):
                name = getattr(node, "module", node.names[0].name)
                assert name.partition(".")[0] not in FILES, f"{module} imports {name} in a function"


def test_the_table_of_extras_leads_from_real_flags_to_real_modules():
    flags = {field.name for command in (data, train, finetune) for field in dataclasses.fields(command.Settings)}
    assert EXTRAS.keys() <= flags
    assert {f"extras.{module}" for row in EXTRAS.values() for module in row.values() if module} <= FILES.keys()


def test_no_files_import_each_other_in_a_circle():
    graph = {module: imports_of(module) for module in FILES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(FILES)
