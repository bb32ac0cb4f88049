"""A task's examples: their texts and labels as they are compared, and those that must not be trained on."""

import hashlib
import json
import random
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from support.cli import UserError, listed
from support.splits import Paths
from support.text import SURROGATE

KEPT = 1_000_000  # characters of a cell, which is more than any sequence holds
NO_LABEL = {"", "-", "-1", "na", "n/a", "#n/a", "nan", "null"}  # in lower case. Each means that, unless it is a class
UNIT = re.compile(r"\s*[(\[][^'\"]{1,30}[)\]]\s*")


class Example(NamedTuple):
    id: str
    text: str  # SQuAD: the question
    text2: str | None  # SQuAD: the context
    label: Any  # a class number, a score, SQuAD's (start, text) pairs, or None if unlabelled


Splits = dict[str, list[Example]]


# Texts and labels.


def tidy(value: object, where: str, compose: bool = True) -> str:
    text = as_text(value, where)[:KEPT].replace("\xa0", " ").strip()
    return unicodedata.normalize("NFC", text) if compose else text


def as_text(value: object, where: str) -> str:
    if isinstance(value, int | float):
        return str(value)
    if not isinstance(value, str):
        raise UserError(f"{where}: expected text, found {json.dumps(value, default=str)[:40]}")
    if SURROGATE.search(value):
        raise UserError(f"{where}: the text holds a lone surrogate (half a character)")
    return value


def spelling(label: object) -> str:
    """As it is written, without padding."""
    name = "" if label is None or label != label else str(label)
    return unicodedata.normalize("NFC", name).strip().replace("\u2212", "-")


def label_name(label: object) -> str:
    """Without what spreadsheets and data frames do to a whole number: 1.0 or 1E+00 for 1.

    Exactly three zeros stay, since 1,000 and 1.000 may be a thousand.
    """
    return re.sub(r"^(-?\d+)([.,](?!000$)0+)?([Ee]\+0+)?$", r"\1", spelling(label))


def label_key(label: object) -> str:
    """Equal for labels that differ only in that, or in case, character width, spacing or a closing full stop."""
    name = re.sub(r"(?<=\w)\.$", "", unicodedata.normalize("NFKC", label_name(label)).casefold())
    return re.sub(r"(?<=\w)[\s_-]+(?=\w)", "_", name)


def class_numbers(
    classes: Sequence[str], aliases: Mapping[str, int], advice: str = ""
) -> Callable[[Example], int | None]:
    """From an example to the number of its class, or to None if it has no label."""
    as_written: dict[str, int | None] = {name: number for number, name in enumerate(classes)}
    by_key = dict.fromkeys(NO_LABEL) | dict(aliases) | {label_key(name): n for n, name in enumerate(classes)}

    def convert(example: Example) -> int | None:
        name = spelling(example.label)
        if name not in as_written:
            keys = [key for key in (label_key(name), name.removesuffix(".000")) if key in by_key]
            if not keys:
                shown = label_name(name)[:40]
                raise UserError(f"{example.id}: unknown label {shown!r}; the classes are {listed(classes)}{advice}")
            as_written[name] = by_key[keys[0]]
        return as_written[name]

    return convert


# What is trained on.


def check_top(examples: Sequence[Example], is_lacking: Callable[[Example], bool] = lambda one: not one.text) -> None:
    """A title or a row of units above the examples would be read as one of them."""
    lacking = [example for example in examples if is_lacking(example)]
    advice = "If it is a title or a row of units, remove it"
    if 0 < len(lacking) < min(5, len(examples)) and lacking == examples[: len(lacking)]:
        raise UserError(f"{examples[0].id} lacks a text or a label, unlike all rows below. {advice}")
    are_units = [bool(UNIT.fullmatch(one.text) and UNIT.fullmatch(str(one.label))) for one in examples[:2]]
    if are_units == [True, False]:
        raise UserError(f"{examples[0].id} has its text and its label in brackets. {advice}")


def sameness(example: Example) -> bytes:
    """Equal whatever the case, the spacing, and the order within a pair."""
    texts = sorted(" ".join(text.casefold().split()) for text in (example.text, example.text2 or ""))
    return hashlib.blake2b("\t".join(texts).encode(), digest_size=12).digest()


def leave_out_unlabelled(splits: Splits, paths: Paths) -> Counter[str]:
    """From train, in place. Returns the count by its reason. No split may be left with nothing to use."""
    train = splits.get("train", [])
    unlabelled = sum(example.label is None for example in train)
    train[:] = [example for example in train if example.label is not None]
    for split, examples in splits.items():
        needs_labels = split == "dev" and "train" in splits
        if not examples or (needs_labels and all(example.label is None for example in examples)):
            what = "rows" if split == "test" else "labelled rows"
            raise UserError(f"{', '.join(map(str, paths[split])) or split} has no {what}")
    return Counter({"with no label": unlabelled})


def leave_out_leaks(splits: Splits) -> Counter[str]:
    """From train, in place: the rows whose text is also scored, since a model could learn their labels by heart."""
    if "train" not in splits:
        return Counter()
    train = splits["train"]
    scored = {sameness(example) for split in splits if split != "train" for example in splits[split]}
    kept = [example for example in train if sameness(example) not in scored] if scored else train
    if not kept:
        raise UserError(f"all {len(train):,} training texts are in the dev or test set too: give those sets other rows")
    splits["train"] = kept
    return Counter({"that are also in dev or test": len(train) - len(kept)})


def repeats(examples: Iterable[Example]) -> int:
    """How many have the text of an earlier one."""
    counts = Counter(map(sameness, examples))
    return counts.total() - len(counts)


def sample(examples: list[Example], most: int | None) -> list[Example]:
    """The same for every seed and checkpoint. Unlabelled examples are the last to be taken."""
    if most is None or most >= len(examples):
        return examples
    order = random.Random(0).sample(range(len(examples)), len(examples))
    order.sort(key=lambda number: examples[number].label is None)
    return [examples[number] for number in sorted(order[:most])]
