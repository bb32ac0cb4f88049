"""Labels as people write them, turned into class numbers, scores, or lists of names.

Each `read_` function takes a user's splits with their labels as written, and the classes if a model has fixed them.
"""

import ast
import contextlib
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from extras.conll import ENTITY_TAG
from extras.own_task.kinds import NEXT_WORD
from support.benchmarks import Example, Splits, class_numbers, label_key, label_name
from support.cli import UserError, listed, note

Read = tuple[Splits, Sequence[str]]
MISSING = {"na", "n/a", "#n/a", "nan", "null"}
NUMBER = re.compile(r"[-+]?(\d[\d.,]*|\.\d+)([Ee][-+]?\d+)?")


def distinct_names(names: Iterable[str]) -> tuple[str, ...]:
    """The first spelling of each label."""
    first: dict[str, str] = {}
    merged = []
    for name in filter(None, dict.fromkeys(names)):
        if first.setdefault(label_key(name), name) != name:
            merged.append(f"{name!r} as {first[label_key(name)]!r}")
    if merged:
        note(f"labels that differ only in case, spacing or a full stop are one: {listed(merged)}")
    return tuple(first[key] for key in sorted(first))


def relabelled(splits: Splits, convert: Callable[[Example], Any]) -> Splits:
    """In place, since a second copy of a large task would double its memory."""
    for examples in splits.values():
        for number, example in enumerate(examples):
            examples[number] = example._replace(label=convert(example))
    return splits


def everyone(splits: Splits) -> Iterator[Example]:
    return (example for examples in splits.values() for example in examples)


# One class a row.


def read_classes(splits: Splits, classes: Sequence[str] | None, is_asked: bool) -> Read:
    for example in everyone(splits):
        if isinstance(example.label, list | dict):
            raise UserError(f"{example.id}: a row has one class, not {str(example.label)[:40]}; see --kind")
    doubt = ""
    if classes is None:
        classes = distinct_names(label_name(example.label) for example in splits["train"])
        words = [name for name in classes if name.casefold() not in MISSING]
        if all(map(NUMBER.fullmatch, words)):
            classes = words
        elif len(words) < len(classes):
            name = min(set(classes) - set(words))
            note(f"{name!r} is taken as a class. If it means no label, leave those cells empty")
        if len(classes) < 2:
            raise UserError(f"the training file needs at least two different labels, and has {list(classes)}")
        if doubt := "" if is_asked else doubt_about(classes):
            note(f"each label is taken as a class of its own. {doubt}")
    return relabelled(splits, class_numbers(classes, dict.fromkeys(MISSING), doubt and f". {doubt}")), classes


def doubt_about(classes: Sequence[str]) -> str:
    if len(classes) > 2 and all(map(NUMBER.fullmatch, classes)) and not any(name.count(",") > 1 for name in classes):
        return "If they are amounts or ratings, add --kind score"
    if several := [name for name in classes if re.search(r"\w\s*[|;,+/]\s*\w|^\[.*\]$|^\d+( \d+)+$", name)]:
        return f"If {several[0][:40]!r} is several labels, add --kind labels"
    return ""


# A number a row.


def read_scores(splits: Splits, classes: Sequence[str] | None, is_asked: bool) -> Read:
    """Whether commas mark decimals or thousands must be clear from the column as a whole."""
    written = {str(one.label).strip(): one.id for one in everyone(splits) if isinstance(one.label, str)}
    with_commas = [text for text in written if "," in text and NUMBER.fullmatch(text)]
    may_be_thousands = all(re.fullmatch(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?", text) for text in with_commas)
    decimal_comma = r"[-+]?(\d+|[1-9]\d{0,2}(\.\d{3})+)(,\d+)?([Ee][-+]?\d+)?"
    may_be_decimals = all(re.fullmatch(decimal_comma, text) for text in written if NUMBER.fullmatch(text))
    if with_commas and may_be_thousands == may_be_decimals:
        text = with_commas[0]
        raise UserError(f"{written[text]}: the comma in {text!r} may mark decimals or thousands: write it as 1234.5")

    def convert(example: Example) -> float | None:
        text = "" if example.label is None else str(example.label).strip().replace("\u2212", "-")
        if text.casefold() in {"", "-", *MISSING}:
            return None
        if with_commas and isinstance(example.label, str):
            text = text.replace(",", "") if may_be_thousands else text.replace(".", "").replace(",", ".")
        with contextlib.suppress(ValueError):
            if abs(score := float(text)) < 1e30:
                return score
        raise UserError(f"{example.id}: the score {str(example.label)[:40]!r} is not a plain number below 1e30")

    relabelled(splits, convert)
    if "train" in splits and len({example.label for example in splits["train"]} - {None}) < 2:
        raise UserError("the training file needs at least two different scores")
    return splits, ()


# Lists of names.


def as_list(cell: Any) -> list[Any] | None:
    """Also of a list that Python, JSON or numpy wrote into a table's cell."""
    if isinstance(cell, list):
        return cell
    if not (isinstance(cell, str) and re.fullmatch(r"\[.*\]", cell.strip(), re.DOTALL)):
        return None
    item = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|-?\d+(?:\.\d*)?"""
    if re.sub(item, "", cell).strip(" \n[],"):
        return None
    with contextlib.suppress(ValueError, SyntaxError):
        texts = [ast.literal_eval(text) for text in re.findall(item, cell)]
        return [x.encode("utf-16", "surrogatepass").decode("utf-16") if isinstance(x, str) else x for x in texts]
    return None


def read_label_lists(splits: Splits, classes: Sequence[str] | None, is_asked: bool) -> Read:
    """A cell is a list, a list of 0s and 1s, or names between the first of | ; , that the column uses."""
    cells = {one.label for one in everyone(splits) if isinstance(one.label, str)}
    texts = [cell for cell in cells if as_list(cell) is None]
    numbers_only = all(re.fullmatch(r"[\d ]*", text) for text in texts)
    separator = next((sign for sign in "|;," if any(sign in text for text in texts)), " " if numbers_only else "|")

    def names_of(example: Example) -> list[str] | None:
        if isinstance(example.label, dict):
            raise UserError(f"{example.id}: the labels are a list, not {str(example.label)[:40]}")
        if example.label is None:
            return None
        items = as_list(example.label)
        if items is None:
            items = str(example.label).strip().removeprefix("[").removesuffix("]").split(separator)
        return [name for name in map(label_name, items) if name]

    lists = [one.label for one in everyone(relabelled(splits, names_of)) if one.label]
    if len({len(names) for names in lists}) == 1 and len(lists[0]) > 1 and set().union(*lists) <= {"0", "1"}:
        relabelled(splits, lambda one: one.label and [str(at) for at, name in enumerate(one.label) if name == "1"])
    for split, examples in splits.items():
        if not any(example.label for example in examples):  # an empty column, as in a file to be labelled
            splits[split] = [example._replace(label=None) for example in examples]
    if classes is None:
        found = distinct_names(name for example in splits["train"] for name in example.label or ())
        classes = sorted(found, key=int) if all(map(str.isdecimal, found)) else found
    respell = speller(splits, classes, label_key)
    return relabelled(splits, lambda one: one.label and list(dict.fromkeys(map(respell, one.label)))), classes


def read_tags(splits: Splits, classes: Sequence[str] | None, is_asked: bool) -> Read:
    def tags_of(example: Example) -> list[str] | None:
        if example.label is None or example.label == "":
            return None
        items = as_list(example.label)
        tags = [label_name(tag) for tag in (str(example.label).split() if items is None else items)]
        words = example.text.count(NEXT_WORD) + 1
        if len(tags) != words or not all(tags):
            raise UserError(f"{example.id}: {words} word(s) but {sum(map(bool, tags))} tag(s)")
        return None if set(tags) == {"_"} else tags

    relabelled(splits, tags_of)
    if classes is None:
        found = list(dict.fromkeys(tag for example in splits["train"] for tag in example.label or ()))
        if all(map(ENTITY_TAG.fullmatch, found)):
            spelt: dict[str, str] = {}
            found = [tag[0].upper() + tag[1:2] + spelt.setdefault(tag[2:].casefold(), tag[2:]) for tag in found]
        classes = sorted(set(found))
    respell = speller(splits, classes, str.casefold)
    return relabelled(splits, lambda one: one.label and list(map(respell, one.label))), classes


def speller(splits: Splits, classes: Sequence[str], key: Callable[[str], str]) -> Callable[[str], str]:
    """From a name to the class that it means. One that is no class stays, and can only be missed."""
    if len(classes) < 2:
        raise UserError(f"the training file needs at least two different labels, and has {list(classes)}")
    by_key = {key(name): name for name in classes}
    counts = Counter(name for example in everyone(splits) for name in example.label or ())
    spelling = {name: name if name in classes else by_key.get(key(name), name) for name in counts}
    unknown = [name for name in counts if spelling[name] not in classes]
    if unknown and len(unknown) == len(counts):
        raise UserError(f"the file has the labels {listed(unknown)}, but the model predicts {listed(classes)}")
    if unknown:
        note(f"the model cannot predict {listed(unknown)}, which count as missed")
    return spelling.__getitem__


READERS = {"class": read_classes, "score": read_scores, "labels": read_label_lists, "tags": read_tags}
