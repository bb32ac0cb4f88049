"""A dev set for a task that has none: a tenth of the training rows, the same for every seed and checkpoint."""

import hashlib
import random
from bisect import bisect
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from support.seams.kind import Example

SEED = 0
SHARE = 0.1


def hold_out(examples: Sequence[Example]) -> tuple[list[Example], list[Example]]:
    """Train and dev. Equal texts stay together, each stratum gives its share, and none is missing from train."""
    groups: dict[bytes, list[int]] = defaultdict(list)
    for number, example in enumerate(examples):
        groups[sameness(example)].append(number)
    stratum_of = strata([example.label for example in examples])
    order = random.Random(SEED).sample(list(groups.values()), len(groups))
    order.sort(key=lambda group: stratum_of[group[0]])

    held_out: set[int] = set()
    in_train: set[Any] = set()
    owed = 0.0
    for group in order:
        owed += SHARE * len(group)
        own = {stratum_of[number] for number in group}
        if owed >= len(group) / 2 and own <= in_train:
            held_out.update(group)
            owed -= len(group)
        else:
            in_train |= own
    train = [example for number, example in enumerate(examples) if number not in held_out]
    return train, [examples[number] for number in sorted(held_out)]


def sameness(example: Example) -> bytes:
    """Equal whatever the case, the spacing, and the order within a pair."""
    texts = sorted(" ".join(text.casefold().split()) for text in (example.text, example.text2 or ""))
    return hashlib.blake2b("\t".join(texts).encode(), digest_size=12).digest()


def strata(labels: Sequence[Any]) -> list[Any]:
    """A class is its own. That of a score is its decile, and that of a list of names the rarest of them."""
    if isinstance(labels[0], float):
        deciles = sorted(labels)[:: max(5, len(labels) // 10)]
        return [bisect(deciles, score) for score in labels]
    if isinstance(labels[0], list):
        counts = Counter(name for names in labels for name in names)
        return [min(names, key=lambda name: (counts[name], name), default="") for names in labels]
    return list(labels)
