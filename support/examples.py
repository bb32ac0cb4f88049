"""A task's examples: their texts and labels as they are compared, and which of them are trained on and scored."""

import hashlib
import json
import random
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

from support.cli import UserError
from support.splits import Paths
from support.text import SURROGATE

KEPT = 1_000_000  # characters of a cell, which is more than any sequence holds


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


# What is trained on and scored.


def sameness(example: Example) -> bytes:
    """Equal whatever the case, the white space, and the order within a pair."""
    texts = sorted("".join(text.casefold().split()) for text in (example.text, example.text2 or ""))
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


def seen_in(train: Iterable[Example], scored: Splits) -> dict[str, set[str]]:
    """For each split, the ids of the labelled examples whose text is in `train`. A model may know those by heart."""
    texts = set(map(sameness, train))
    return {
        split: {one.id for one in examples if one.label is not None and sameness(one) in texts}
        for split, examples in scored.items()
    }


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
