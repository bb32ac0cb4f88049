"""Showing how far a long pass over a task's rows has got."""

import sys
from collections.abc import Iterable, Iterator
from typing import TypeVar

from tqdm import tqdm

Item = TypeVar("Item")
LINE_EVERY = 100_000  # items, where there is no terminal for a bar


def counted(items: Iterable[Item], doing: str, total: int | None = None) -> Iterator[Item]:
    bar = tqdm(items, doing, total, leave=False, unit=" rows", unit_scale=True, delay=1, disable=None)
    for number, item in enumerate(bar, 1):
        if bar.disable and number % LINE_EVERY == 0:
            print(f"{doing}: {number:,} rows", file=sys.stderr)
        yield item
