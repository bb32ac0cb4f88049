"""Which of a user's files and rows are train, dev and test; and a dev set for a task that has none."""

import random
import re
from bisect import bisect
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from extras.finetuning.settings import Settings
from extras.readers.own_task.reading import TAG_FILES
from extras.readers.splits import (
    Paths,
    claim_of,
    data_path,
    joining_advice,
    note_unused,
    split_files,
    split_of,
    subfolder,
    to_evaluate,
    visible,
)
from support.benchmarks import SOLE_CONFIG
from support.cli import UserError
from support.examples import Example, sameness

HELD_OUT_SEED = 0
HELD_OUT_SHARE = 0.1


def find_files(settings: Settings, main: str) -> Paths:
    """A single file, or a folder that has a folder for each class, is the `main` split.

    With --eval-only, train is read only to know which texts the model has seen.
    """
    if settings.data is None:
        raise UserError("--task custom needs --data: a file, or a folder with train and optionally dev and test files")
    root = data_path(settings.data)
    if root.is_file():
        return {main: [root]}
    root = subfolder(root, "custom") or root
    root = subfolder(root, SOLE_CONFIG) or root
    entries = visible(root)
    found = {split: paths for split, paths in split_files(root).items() if "_" not in split}  # MNLI's second sets aside
    folders = [path for path in entries if path.is_dir()]
    if not found and len(folders) == 1 and wraps_the_task(folders[0]):
        note_unused([path for path in entries if path not in folders])
        return find_files(replace(settings, data=str(folders[0])), main)
    if not found and not all(split_of(path.name) for path in folders):
        if not settings.kind and not settings.eval_only:
            check_class_folders(root, folders)
        return {main: [root]}
    if settings.eval_only:
        found = to_evaluate(found) | {split: found[split] for split in found.keys() & {"train"}}
    for split in [main, "test"] if settings.predict else [main]:
        if split not in found:
            advice = f"add one, or name a single file. {joining_advice()}"
            raise UserError(f"--data {root} has no {split} file, such as {split}.csv: {advice}")
    used = {*TAG_FILES, *(path.relative_to(root).parts[0] for paths in found.values() for path in paths)}
    note_unused([path for path in entries if path.name not in used])
    return found


def wraps_the_task(folder: Path) -> bool:
    """As an unpacked archive or a copy from the Hub does. A class's folder would hold only texts."""
    return not folder.is_symlink() and any(path.is_dir() or claim_of(path) for path in visible(folder))


def check_class_folders(root: Path, folders: Sequence[Path]) -> None:
    """Folders that hold the same folders, or that speak of splits, may well be no classes."""
    inner = Counter(path.name for folder in folders for path in visible(folder) if path.is_dir())
    doubts = [f"several folders hold one called {name!r}" for name, count in inner.items() if count > 1]
    if {"train", "test"} <= {split_of(word) for folder in folders for word in re.split(r"[\W_]", folder.name)}:
        doubts.append("its folders name splits")
    if doubts:
        advice = "Lay the texts out as CLASS/ or as train/CLASS/, or add --kind class if its folders are the classes"
        raise UserError(f"--data {root}: {doubts[0]}. {advice}")


def by_stratum(examples: Sequence[Example]) -> tuple[list[list[int]], list[Any]]:
    """The numbers of equal texts in groups, which are shuffled within each stratum; and each example's stratum."""
    groups: dict[bytes, list[int]] = defaultdict(list)
    for number, example in enumerate(examples):
        groups[sameness(example)].append(number)
    stratum_of = strata([example.label for example in examples])
    order = random.Random(HELD_OUT_SEED).sample(list(groups.values()), len(groups))
    return sorted(order, key=lambda group: stratum_of[group[0]]), stratum_of


def folds_of(examples: Sequence[Example], count: int) -> dict[str, int]:
    """Each example's fold, by its id. Equal texts stay together, and each stratum is dealt out evenly."""
    folds: list[list[int]] = [[] for _ in range(min(count, len(examples)))]
    for group in by_stratum(examples)[0]:
        min(folds, key=len).extend(group)
    return {examples[number].id: fold for fold, numbers in enumerate(folds) for number in numbers}


def hold_out(examples: Sequence[Example]) -> tuple[list[Example], list[Example]]:
    """Train and dev, alike for every seed. Equal texts stay together, and train keeps some rows of every label."""
    order, stratum_of = by_stratum(examples)
    held_out: set[int] = set()
    in_train: set[Any] = set()
    owed = 0.0
    for group in order:
        owed += HELD_OUT_SHARE * len(group)
        own = {stratum_of[number] for number in group}
        if owed >= len(group) / 2 and own <= in_train:
            held_out.update(group)
            owed -= len(group)
        else:
            in_train |= own
    if isinstance(examples[0].label, list):  # a stratum is only the rarest of a row's names
        learnt = {name for number, one in enumerate(examples) if number not in held_out for name in one.label}
        for group in order:
            if not learnt.issuperset(names := [name for number in group for name in examples[number].label]):
                held_out.difference_update(group)
                learnt.update(names)
    train = [example for number, example in enumerate(examples) if number not in held_out]
    return train, [examples[number] for number in sorted(held_out)]


def strata(labels: Sequence[Any]) -> list[Any]:
    """A class is its own. That of a score is its decile, and that of a list of names the rarest of them."""
    if isinstance(labels[0], float):
        deciles = sorted(labels)[:: max(5, len(labels) // 10)]
        return [bisect(deciles, score) for score in labels]
    if isinstance(labels[0], list):
        counts = Counter(name for names in labels for name in names)
        return [min(names, key=lambda name: (counts[name], name), default="") for names in labels]
    return list(labels)
