"""Finding a task's files: in GLUE's folders, beside SQuAD's JSON, in the Hub's layouts, or on the Hub."""

import re
from collections.abc import Collection
from pathlib import Path

from support import hub, tables
from support.cli import UserError, note
from support.columns import simplified
from support.finetuning.tasks import Splits, Task
from support.text import unpacked_name

SOLE_CONFIG = "plain_text"  # the folder of a Hub data set that holds one task
SPLIT = re.compile(
    r"(?P<split>train|test|dev|val|valid|validation)(?:[-_]matched|(?P<other>[-_]mismatched))?"
    r"(?:-v(?P<version>\d\.\d)|-\d+-of-(?P<shards>\d+)(?:-\w+)?)?"
)


def download(task: Task, advice: str = "Give a local copy with --data DIR") -> Path:
    """The task's folder of Parquet files, from the Hub or its cache."""
    assert task.files.repo
    root = hub.fetch(task.files.repo, "dataset", [f"{task.name}/*.parquet", f"{SOLE_CONFIG}/*.parquet"], advice)
    folder = subfolder(root, task.name) or subfolder(root, SOLE_CONFIG)
    if folder is None:  # the cache holds only other tasks
        raise hub.failure(task.files.repo, None, advice)
    return folder


def find_splits(task: Task, data: str | None, glue: Collection[str], is_only: bool = True) -> dict[str, list[Path]]:
    """The files of train, dev and test, and of MNLI's dev_mismatched and test_mismatched. A lone file is dev."""
    root = download(task) if data is None else Path(data)
    if not root.exists():
        raise UserError(f"--data {root} does not exist")
    if root.is_file() and is_only:
        return {"dev": [root]}
    folder = subfolder(root, task.name) or subfolder(subfolder(root, "glue") or root, task.name)
    is_anothers = simplified(root.resolve().name) in set(glue) - {task.name}
    if data and not folder and (is_anothers or not is_only):
        raise UserError(f"--data {root} has no folder for {task.name}")
    folder = folder or root
    return list_splits(subfolder(folder, SOLE_CONFIG) or folder)


def subfolder(root: Path, name: str) -> Path | None:
    children = sorted(root.iterdir()) if root.is_dir() else []
    return next((path for path in children if path.is_dir() and simplified(path.name) == simplified(name)), None)


def list_splits(folder: Path, more_formats: Collection[str] = (), by_ending: bool = False) -> dict[str, list[Path]]:
    """`by_ending` admits such names as reviews_train.csv."""
    found: dict[str, list[tuple[Path, re.Match[str]]]] = {}
    for path in sorted(folder.iterdir()):
        name = path.name.lower()
        if tables.format_of(path) in {*tables.FORMATS, "txt", "xlsx", *more_formats}:
            name = unpacked_name(path).stem
        elif not path.is_dir():
            continue
        if match := SPLIT.fullmatch(re.split(r"[\W_\d]", name)[-1] if by_ending else name):
            split = match["split"] if match["split"] in ("train", "test") else "dev"
            found.setdefault(f"{split}_mismatched" if match["other"] else split, []).append((path, match))
    splits = {}
    for split, matches in found.items():
        if len(matches) > 1:  # SQuAD 2.0 beside 1.1, or the workbook beside its CSV
            matches = [(p, m) for p, m in matches if m["version"] != "2.0" and p.suffix != ".xlsx"] or matches
        paths = [path for path, _ in matches]
        if len(paths) != (expected := int(matches[0][1]["shards"] or 1)):
            raise UserError(f"{folder}: expected {expected} {split} file(s), found {', '.join(p.name for p in paths)}")
        if paths[0].is_dir():
            paths = sorted(path for path in paths[0].iterdir() if tables.format_of(path) in tables.FORMATS - {"json"})
        splits[split] = paths
    return splits


def check_labelled(task: Task, splits: Splits, paths: dict[str, list[Path]]) -> None:
    """Unlabelled rows are taken out of train, and no split may be left with nothing to use."""
    if "train" in splits:
        if unlabelled := sum(example.label is None for example in splits["train"]):
            note(f"{task.name}: {unlabelled:,} training row(s) have no label and are left out")
        splits["train"] = [example for example in splits["train"] if example.label is not None]
    for split, examples in splits.items():
        needs_labels = split == "dev" and "train" in splits
        if not examples or (needs_labels and all(example.label is None for example in examples)):
            what = "rows" if split == "test" else "labelled rows"
            raise UserError(f"{', '.join(map(str, paths[split])) or split} has no {what}")
