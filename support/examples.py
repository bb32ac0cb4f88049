"""A task's examples: their texts as they are read and compared, and a sample of them."""

import hashlib
import json
import random
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

from support.cli import UserError

SURROGATE = re.compile("[\ud800-\udfff]")
KEPT = 1_000_000  # characters of a cell, which is more than any sequence holds


class Example(NamedTuple):
    id: str
    text: str  # SQuAD: the question
    text2: str | None  # SQuAD: the context
    label: Any  # a class number, a score, SQuAD's (start, text) pairs, or None if unlabelled


Splits = dict[str, list[Example]]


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


def sameness(example: Example) -> bytes:
    """Equal whatever the case, the white space, and the order within a pair."""
    texts = sorted("".join(text.casefold().split()) for text in (example.text, example.text2 or ""))
    return hashlib.blake2b("\t".join(texts).encode(), digest_size=12).digest()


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
