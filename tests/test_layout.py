"""The paper's path is the five files and a flat support/. Only an import inside a function leads up to extras/."""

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


def test_imports_at_the_top_of_a_file_run_one_way():
    for module in FILES:
        for imported in imports_of(module, ast.iter_child_nodes):
            is_a_sibling = "." in imported + module and height(imported) == height(module)
            assert height(imported) < height(module) or is_a_sibling, f"{module} imports {imported}"


def test_the_papers_path_imports_nothing_of_ours_in_a_function_but_an_extra():
    for module in (module for module in FILES if height(module) < HEIGHT["extras"]):
        hidden = imports_of(module, ast.walk) - imports_of(module, ast.iter_child_nodes)
        assert all(name.startswith("extras") and height(module) > 0 for name in hidden), f"{module} imports {hidden}"


def test_no_files_import_each_other_in_a_circle():
    graph = {module: imports_of(module, ast.iter_child_nodes) for module in FILES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(FILES)
