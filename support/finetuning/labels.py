"""Labels as people write them, turned into class numbers or scores."""

import math
import re
import unicodedata
from collections.abc import Sequence

from support.cli import UserError
from support.seams.kind import Example


def label_name(label: object) -> str:
    """As written, but for what spreadsheets and data frames do to labels: padding, and 1.0 or 1E+00 for 1."""
    name = "" if label is None or label != label else unicodedata.normalize("NFC", str(label)).strip()
    return re.sub(r"^(-?\d+)([.,]0+)?([Ee]\+0+)?$", r"\1", name.replace("\u2212", "-"))


def label_key(name: str) -> str:
    """Equal for labels that differ only in case, character width, spacing or a closing full stop."""
    name = re.sub(r"(?<=\w)\.$", "", unicodedata.normalize("NFKC", name).casefold())
    return re.sub(r"(?<=\w)[\s_-]+(?=\w)", "_", name)


def infer_classes(examples: Sequence[Example]) -> tuple[str, ...]:
    names: dict[str, str] = {}
    for example in examples:
        if isinstance(example.label, list | dict):
            raise UserError(f"{example.id}: a row has one label, not {example.label}")
        if name := label_name(example.label):
            names.setdefault(label_key(name), name)
    if len(names) < 2:
        raise UserError(f"the training file needs at least two different labels, and has {list(names.values())}")
    return tuple(names[key] for key in sorted(names))


def number_labels(examples: Sequence[Example], classes: Sequence[str], by_number: bool) -> list[Example]:
    """Labels become class numbers, or scores if there are no classes. `by_number` admits the Hub's integers."""
    known: dict[str, int | None] = {"": None, "-1": None, "-": None}
    if by_number:
        known |= {str(number): number for number in range(len(classes))}
    known |= {label_key(name): number for number, name in enumerate(classes)}

    def convert(example: Example) -> float | None:
        name = label_name(example.label)
        if label_key(name) in known:
            return known[label_key(name)]
        if classes:
            raise UserError(f"{example.id}: unknown label {name[:40]!r}; the classes are {', '.join(classes)[:200]}")
        try:
            score = float(name.replace(",", "."))
        except ValueError:
            score = math.nan
        if not 0 <= score <= 5:
            raise UserError(f"{example.id}: the score {name[:40]!r} is not a number from 0 to 5")
        return score

    return [example._replace(id=str(i), label=convert(example)) for i, example in enumerate(examples)]
