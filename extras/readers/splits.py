"""Which of a folder's files are train, dev and test: for GLUE, SQuAD, tasks of one's own and treebanks alike."""

import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from extras.readers.tables import CONLL_FORMATS, FORMATS, WORKBOOKS, format_of, simplified, unpacked_name
from support.cli import Item, UserError, listed, note
from support.examples import Splits

Paths = dict[str, list[Path]]  # each split's files

SPLIT_OF = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["dev", "devel", "development", "val", "valid", "validation", "testa", "eval"], "dev"),
    **dict.fromkeys(["test", "testing", "testb"], "test"),
}
ENDINGS = {*FORMATS, *WORKBOOKS, *CONLL_FORMATS, "txt", ""}
# What publishers add to a split's name: MNLI's genres, SQuAD's version, and the Hub's shards.
ADDITIONS = re.compile(r"(?:[-_]matched|(?P<other>[-_]mismatched))?(?:-v(?P<version>\d\.\d)|-\d+-of-\d+(?:-\w+)?)?$")
JOINING = (
    "If the texts and the labels are in two files, join each split's two into a new folder, as in: "
    "mkdir -p NEW; paste {} {} | tr -d '\\r' > NEW/train.tsv. Then give --data NEW --text-column 1 --label-column 2"
)


class Claim(NamedTuple):
    """How a name speaks of a split. Of a folder's claims, the lowest count."""

    looseness: int  # 0 for train.csv, 1 for news.train, 2 for train.char.bmes
    is_stand_in: bool  # eval beside dev, a workbook beside its CSV, or SQuAD 2.0 beside 1.1
    split: str


def data_path(name: str) -> Path:
    if not Path(name).exists():
        raise UserError(f"--data {name} does not exist")
    return Path(name)


def split_of(name: object) -> str | None:
    """Of a word, such as a table's cell."""
    return SPLIT_OF.get(re.sub(r"[ _-]?(set|data)$", "", str(name).strip().lower()))


def claim_of(path: Path) -> Claim | None:
    name = unpacked_name(path)
    if path.is_dir() and not (shards_in(path) or any(child.is_dir() for child in path.iterdir())):
        return None  # a folder of texts is a class, also if it is called train
    if path.is_file() and format_of(path) not in {*ENDINGS, *SPLIT_OF}:
        return None
    stem = name.stem if path.is_file() and format_of(path) in ENDINGS else name.name
    additions = ADDITIONS.search(stem)
    assert additions
    words = re.split(r"[\W_\d]", stem[: additions.start()])
    named = [word for word in words if word in SPLIT_OF]
    if len(named) != 1:
        return None
    looseness = 0 if words == named else 1 if words[-1] in named else 2
    is_stand_in = named == ["eval"] or format_of(path) in WORKBOOKS or additions["version"] == "2.0"
    return Claim(looseness, is_stand_in, SPLIT_OF[named[0]] + ("_mismatched" if additions["other"] else ""))


def split_files(folder: Path) -> Paths:
    """Only the plainest kind of name counts: beside train.csv, test_labels.csv is no split."""
    claims = {path: claim for path in visible(folder) if (claim := claim_of(path))}
    found: Paths = {}
    for path, claim in claims.items():
        best = min(other for other in claims.values() if other.split == claim.split)
        if claim == best and claim.looseness == min(claims.values()).looseness:
            found.setdefault(claim.split, []).append(path)
    for split, paths in sorted(found.items(), reverse=True):  # train first
        check_count(split, paths)
    return {split: shards_in(paths[0]) or paths for split, paths in found.items()}


def check_count(split: str, paths: Sequence[Path]) -> None:
    shards = re.search(r"-of-(\d+)", paths[0].name)
    if len(paths) == (expected := int(shards[1]) if shards else 1):
        return
    message = f"expected {expected} {split} file(s), found {', '.join(map(str, paths))}: keep one of each split"
    raise UserError(message if shards else f"{message}. {joining_advice(paths)}")


def joining_advice(paths: Sequence[Path] = ()) -> str:
    """With the files' names, if they are two and one name speaks of labels."""
    labels = [path for path in paths if re.search("label|target", path.name, re.IGNORECASE)]
    texts = [path for path in paths if path not in labels]
    names = [shlex.quote(str(path)) for path in texts + labels]
    return JOINING.format(*(names if len(texts) == len(labels) == 1 else ["TEXTS", "LABELS"]))


def shards_in(folder: Path) -> list[Path]:
    """As the Hub's library saves a split, whose .json files are no rows."""
    return sorted(path for path in folder.glob("*") if format_of(path) in {*FORMATS, *CONLL_FORMATS} - {"json"})


def to_evaluate(by_split: dict[str, list[Item]]) -> dict[str, list[Item]]:
    """With --eval-only train is left out, and test stands in for a missing dev."""
    scored = {split: items for split, items in by_split.items() if split != "train"}
    return {"dev": scored["test"]} if "test" in scored and "dev" not in scored else scored


def leave_out_unlabelled(splits: Splits, paths: Paths) -> int:
    """From train, in place. Returns their count. No split may be left with nothing to use."""
    train = splits.get("train", [])
    unlabelled = sum(example.label is None for example in train)
    train[:] = [example for example in train if example.label is not None]
    for split, examples in splits.items():
        needs_labels = split == "dev" and "train" in splits
        if not examples or (needs_labels and all(example.label is None for example in examples)):
            what = "rows" if split == "test" else "labelled rows"
            raise UserError(f"{', '.join(map(str, paths[split])) or split} has no {what}")
    return unlabelled


def visible(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("*") if not path.name.startswith((".", "~$", "__MACOSX")))


def subfolder(root: Path, name: str) -> Path | None:
    return next((path for path in visible(root) if path.is_dir() and simplified(path.name) == simplified(name)), None)


def note_unused(names: Sequence[object]) -> None:
    if names:
        note(f"not used: {listed([str(name) for name in names], 20)}")
