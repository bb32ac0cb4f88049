"""Labels as people write them, turned into class numbers, scores, or lists of names.

Each `read_` function changes the labels of a user's splits in place, and returns the classes. It is given those if a
model has fixed them, and is told whether --kind was given, which settles a doubt about the kind.
"""

import ast
import contextlib
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from extras.conll import ENTITY_TAG, entity_tags
from extras.own_task.kinds import continuation
from extras.own_task.reading import UNLABELLED
from support.cli import UserError, listed, note
from support.examples import NO_LABEL, Example, Splits, class_numbers, label_key, label_name, spelling

Classes = Sequence[str]
MISSING = NO_LABEL - {"", "-", "-1"}  # the marks that are words
RARE = 0.1  # of the rows
TICKS = {**dict.fromkeys(["1", "true", "yes"], True), **dict.fromkeys(["0", "false", "no"], False)}
NUMBER = re.compile(r"[-+]?(\d[\d.,]*|\.\d+)([Ee][-+]?\d+)?")
BRACKETED = re.compile(r"""\[(.*)\]|\{(.*)\}|(?:c|set)?\((?=['")]|[^ ][^,]*+,)(.*)\)""", re.DOTALL)
ITEM = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|-?\d+(?:\.\d*)?""")
UNCLOSED = re.compile(r"[\[({][^\[\](){}]+$")
FEW = 0.05  # of the rows
SEPARATORS = "|;,"  # between the labels in a cell
RARE_SEPARATORS = "# "  # which count only between names that also stand alone
JOINED_ADVICE = "is made of other labels: add --kind labels if it is several, and else --kind class or --kind score"
STRUCTURE_ADVICE = (
    "holds spans or other structure, and no plain names. Convert an annotation tool's spans to a tag for each word, "
    'as CoNLL or as JSON Lines of "tokens" and "tags"'
)


def inside(cell: object) -> str | None:
    """What stands between the brackets of a list, a set or a tuple. A word in parentheses is none of those."""
    match = BRACKETED.fullmatch(cell.strip()) if isinstance(cell, str) else None
    return match[match.lastindex or 0] if match else None


def is_nested(cell: str) -> bool:
    """Whether it is a mapping, or a list of more than names."""
    return bool(re.search(r"[\[{(:]", ITEM.sub("", inside(cell) or "")))


def as_list(cell: object) -> list[Any] | None:
    """Also of a flat one that Python, JSON, numpy or R wrote into a table's cell."""
    if isinstance(cell, list):
        return cell
    if (items := inside(cell)) is None or ITEM.sub("", items).strip(" \n,"):
        return None
    with contextlib.suppress(ValueError, SyntaxError):
        texts = [ast.literal_eval(text) for text in ITEM.findall(items)]
        return [x.encode("utf-16", "surrogatepass").decode("utf-16") if isinstance(x, str) else x for x in texts]
    return None


def names_of(items: Sequence[Any], where: str) -> list[str]:
    if any(isinstance(item, list | dict) for item in items) or [*map(type, items)] == [int, int, str]:
        raise UserError(f"{where}: {str(items)[:40]} {STRUCTURE_ADVICE}")
    return [spelling(item) for item in items]


def distinct_names(spellings: Counter[str], is_asked: bool, kind: str) -> tuple[str, ...]:
    """The classes, each by its first spelling. Spellings that may be two classes stop it, unless --kind says so."""
    groups: dict[str, list[str]] = {}
    for name in filter(None, spellings):
        groups.setdefault(label_key(name), []).append(name)
    has_fractions = any(re.fullmatch(r"-?\d+[.,]\d+", label_name(name)) for name in spellings)
    is_all_respelt = all(len(group) > 1 for group in groups.values())  # as where two sources were joined
    classes = []
    merged = []
    for key, group in sorted(groups.items()):
        if NUMBER.fullmatch(key):  # 250.0 and 250.00 may be codes, where 1 and 1.0 alone are not
            is_doubtful = len(group) > 1 and (has_fractions or len(group) - (key in group) > 1)
        else:
            is_usual = [spellings[name] >= max(5, spellings[group[0]] / 3) for name in group]
            is_doubtful = sum(is_usual) > 1 and (len(key) == 1 or not is_all_respelt)
        if is_doubtful and not is_asked:
            advice = f"If they are one, write them alike. If they are different, add --kind {kind}"
            raise UserError(f"the training rows have the labels {listed([repr(name) for name in group])}. {advice}")
        if is_doubtful:
            classes += sorted(group)
            note(f"{listed([repr(name) for name in group])} are kept apart. If they are one label, write them alike")
        else:
            classes.append(group[0] if has_fractions else label_name(group[0]))
            merged += [f"{name!r} as {classes[-1]!r}" for name in group[1:] if not NUMBER.fullmatch(key)]
    if merged:
        note(f"labels that differ only in case, spacing or a full stop are one: {listed(merged)}")
    return tuple(classes)


def means_no_label(name: str, counts: Counter[str]) -> bool:
    """Whether a mark of NO_LABEL is that, and no class, given how often train has each label by its key."""
    others = [other for other in counts if other not in NO_LABEL]
    if name == "-":  # but beside + it is a class
        return len(others) > 1 and all(re.search(r"\w", other) for other in others)
    if name == "-1":  # but on a scale, or beside 0 and 1 alone, it is a class
        is_scale = set(others) <= {"0", "1"} or any(other.startswith("-") for other in others)
        return counts[name] < RARE * counts.total() and not is_scale
    return name in NO_LABEL and all(map(NUMBER.fullmatch, others))


def relabel(splits: Splits, convert: Callable[[Example], Any]) -> None:
    """In place, since a second copy of a large task would double its memory."""
    for examples in splits.values():
        for number, example in enumerate(examples):
            examples[number] = example._replace(label=convert(example))


def everyone(splits: Splits) -> Iterator[Example]:
    return (example for examples in splits.values() for example in examples)


def check_classes(splits: Splits, classes: Classes, is_asked: bool) -> None:
    if len(classes) < 2:
        raise UserError(f"the training file needs at least two different labels, and has {list(classes)}")
    words = {word for name in classes for word in name.split()}
    if not is_asked and "O" in words and entity_tags(words) - {"O"}:
        advice = "Add --kind tags, with --group-column NAME if a row is one word; or else --kind class"
        raise UserError(f"{splits['train'][0].id}: the labels look like the tags of single words. {advice}")


# One class a row.


def read_classes(splits: Splits, classes: Classes | None, is_asked: bool) -> Classes:
    for where, _, _, label in everyone(splits):
        if is_nested(str(label)):
            raise UserError(f"{where}: {str(label)[:40]} {STRUCTURE_ADVICE}")
        if as_list(str(label)) is not None or "," in (inside(label) or ""):
            raise UserError(f"{where}: a row has one class, not {str(label)[:40]}. For several, give --kind labels")
    doubt = ""
    if classes is None:
        spellings = Counter(spelling(example.label) for example in splits["train"])
        counts: Counter[str] = Counter()
        for name, count in spellings.items():
            counts[label_key(name)] += count
        marks = {name for name in counts.keys() & NO_LABEL if means_no_label(name, counts)}
        spellings = Counter({name: count for name, count in spellings.items() if label_key(name) not in marks})
        classes = distinct_names(spellings, is_asked, "class")
        if odd := [name for name in classes if name.casefold() in MISSING or UNLABELLED.fullmatch(name)]:
            note(f"{odd[0]!r} is taken as a class. If it means no label, leave those cells empty")
        check_classes(splits, classes, is_asked)
        if not is_asked:
            check_alike([example for example in splits["train"] if label_key(example.label) not in marks])
            check_separator(splits["train"], classes, SEPARATORS + RARE_SEPARATORS, JOINED_ADVICE)
        if doubt := "" if is_asked else doubt_about(classes):
            note(f"each label is taken as a class of its own. {doubt}")
    relabel(splits, class_numbers(classes, {}, doubt and f". {doubt}"))
    return classes


def check_alike(train: Sequence[Example]) -> None:
    """A few words among numbers, or a few numbers among words, are most often slips."""
    numbers: list[Example] = []
    words: list[Example] = []
    for example in train:
        if (name := label_name(example.label)).casefold() not in {"", *MISSING}:
            (numbers if NUMBER.fullmatch(name) else words).append(example)
    if 0 < len(few := min(numbers, words, key=len)) <= FEW * len(train):
        others = f"nearly all others are {'words' if few is numbers else 'numbers'}"
        advice = "Mend it, or add --kind class to make it a class"
        raise UserError(f"{few[0].id}: the label is {str(few[0].label)[:40]!r}, where {others}. {advice}")


def doubt_about(classes: Classes) -> str:
    if len(classes) > 2 and all(map(NUMBER.fullmatch, classes)) and not any(name.count(",") > 1 for name in classes):
        or_lists = ", or --kind labels if commas divide labels" if any("," in name for name in classes) else ""
        return f"If they are amounts or ratings, add --kind score{or_lists}"
    if several := [name for name in classes if re.search(r"\w\s*[|;,+/]\s*\w|^\d+( \d+)+$", name)]:
        return f"If {several[0][:40]!r} is several labels, add --kind labels"
    return ""


# A number a row.


def read_scores(splits: Splits, classes: Classes | None, is_asked: bool) -> Classes:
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
        if text.casefold() in NO_LABEL - {"-1"}:
            return None
        if with_commas and isinstance(example.label, str):
            text = text.replace(",", "") if may_be_thousands else text.replace(".", "").replace(",", ".")
        with contextlib.suppress(ValueError):
            if abs(score := float(text)) < 1e30:
                return score
        raise UserError(f"{example.id}: the score {str(example.label)[:40]!r} is not a plain number below 1e30")

    relabel(splits, convert)
    if "train" in splits and len({example.label for example in splits["train"]} - {None}) < 2:
        raise UserError("the training file needs at least two different scores")
    return ()


# Several labels a row.


def ticked(where: str, row: dict[str, Any], columns: Sequence[Sequence[str]]) -> list[str] | None:
    """The labels of a row that has a 0/1 column for each. None if all those cells are empty."""
    cells = {name: label_name(row[f"label:{name}"]).casefold() for name, *_ in columns}
    if set(cells.values()) <= NO_LABEL:
        return None
    for name, cell in cells.items():
        if cell not in TICKS:
            raise UserError(f"{where}: the column {name!r} holds {cell[:40]!r}, where a label's column holds 0 or 1")
    return [name for name, cell in cells.items() if TICKS[cell]]


def read_label_lists(splits: Splits, classes: Classes | None, is_asked: bool) -> Classes:
    """A cell is a list, a list of 0s and 1s, or names between the first of | ; , that the column uses."""
    cells: dict[str, str] = {}  # each different one is read once, and has the place where it first stands
    for example in everyone(splits):
        if isinstance(example.label, str):
            cells.setdefault(example.label, example.id)
    texts = [cell for cell in cells if as_list(cell) is None and cell.strip().casefold() not in MISSING]
    numbers_only = all(re.fullmatch(r"[\d ]*", text) for text in texts)
    signs = [sign for sign in SEPARATORS if any(sign in text for text in texts)]
    signs = signs or [sign for sign in RARE_SEPARATORS if joined_name(texts, sign)]
    separator = next(iter(signs), " " if numbers_only else "|")
    missing = MISSING - {name.strip().casefold() for text in texts for name in text.split(separator)}
    for examples in splits.values():
        check_empty_cells(examples)

    def names_in(cell: object, where: str) -> list[str] | None:
        if cell is None or str(cell).strip().casefold() in missing:
            return None
        if (items := as_list(cell)) is None:
            items = (inside(cell) or str(cell)).split(separator)
            if is_nested(str(cell)) or any(inside(item) or UNCLOSED.search(item) for item in items):
                raise UserError(f"{where}: {str(cell)[:40]} {STRUCTURE_ADVICE}")
        return list(filter(None, names_of(items, where)))

    read = {cell: names_in(cell, where) for cell, where in cells.items()}
    relabel(splits, lambda one: read[one.label] if isinstance(one.label, str) else names_in(one.label, one.id))
    if is_ticks([one for one in everyone(splits) if one.label]):
        relabel(
            splits, lambda one: one.label and [str(at) for at, name in enumerate(one.label) if TICKS[label_key(name)]]
        )
    for split, examples in splits.items():
        if not any(example.label for example in examples):  # an empty column, as in a file to be labelled
            splits[split] = [example._replace(label=None) for example in examples]
    if classes is None:
        found = distinct_names(Counter(name for one in splits["train"] for name in one.label or ()), is_asked, "labels")
        classes = sorted(found, key=int) if all(map(str.isdecimal, found)) else found
        check_classes(splits, classes, is_asked)
        check_separator(splits["train"], classes, SEPARATORS, "has another sign between its labels than other rows")
    respell = speller(splits, classes, label_key)
    relabel(splits, lambda one: one.label and list(dict.fromkeys(map(respell, one.label))))
    return classes


def check_empty_cells(examples: Sequence[Example]) -> None:
    """An empty cell may mean none of the labels, or not yet labelled. It is the first, unless most are empty."""
    empty = [one.id for one in examples if isinstance(one.label, str) and not one.label.strip()]
    counts = f"{len(empty):,} of {len(examples):,} label cells are empty"
    advice = "Write NA in a row that is not labelled, and [] in one that has none of the labels"
    if len(examples) / 2 < len(empty) < len(examples):
        raise UserError(f"{empty[0]}: {counts}. {advice}")
    if 0 < len(empty) < len(examples):
        note(f"{empty[0]}: {counts}, and count as having none of the labels. {advice}")


def is_ticks(examples: Sequence[Example]) -> bool:
    """Whether each list has a 0 or a 1 for every label. If most of them have, all must."""
    widths = [len(one.label) if all(label_key(name) in TICKS for name in one.label) else 0 for one in examples]
    width, count = Counter(widths).most_common(1)[0] if widths else (0, 0)
    if width > 2 and len(widths) / 2 < count < len(widths):
        odd = next(one for one, own in zip(examples, widths, strict=True) if own != width)
        raise UserError(f"{odd.id}: the labels are {listed(odd.label)}, where other rows have {width} zeros and ones")
    return width > 1 and count == len(widths)


def joined_name(names: Sequence[str], signs: str) -> str | None:
    """The first that is made of other names, with one of the `signs` between them."""
    known = set(map(label_key, names))
    for name in names:
        parts = [label_key(part) for part in re.split(f" *[{signs}] *", name.strip())]
        if len(parts) > 1 and known.issuperset(parts):
            return name
    return None


def check_separator(train: Sequence[Example], classes: Classes, signs: str, fault: str) -> None:
    if name := joined_name(classes, signs):
        where = next(one.id for one in train if label_key(name) in map(label_key, as_list(one.label) or [one.label]))
        raise UserError(f"{where}: {name[:40]!r} {fault}")


# A tag a word.


def read_tags(splits: Splits, classes: Classes | None, is_asked: bool) -> Classes:
    if classes is None:
        counts = Counter(tag for example in splits["train"] for tag in example.label or ())
        found = list(counts)
        if all(map(ENTITY_TAG.fullmatch, found)):
            spelt: dict[str, str] = {}
            found = [tag[0].upper() + tag[1:2] + spelt.setdefault(tag[2:].casefold(), tag[2:]) for tag in found]
        classes = sorted(set(found))
        check_classes(splits, classes, is_asked=True)
        classes = sorted({*classes, *map(continuation, classes)})
        if all(map(str.isdecimal, classes)) and max(counts.values()) > counts.total() / 2:
            doubt = f"{splits['train'][0].id}: the tags are numbers, in which entities cannot be found"
            advice = "Put their names beside the file, in the Hub's dataset_info.json or a line each in labels.txt"
            if not is_asked:
                raise UserError(f"{doubt}. {advice}; or add --kind tags to score them by accuracy")
            note(f"{doubt}. {advice}")
    respell = speller(splits, classes, str.casefold)
    relabel(splits, lambda one: one.label and list(map(respell, one.label)))
    return classes


def speller(splits: Splits, classes: Classes, key: Callable[[str], str]) -> Callable[[str], str]:
    """From a name to the class that it means. One that is no class stays, and can only be missed."""
    by_key = {key(name): name for name in classes}
    counts = Counter(name for example in everyone(splits) for name in example.label or ())
    known = set(classes)
    meant = {name: name if name in known else by_key.get(key(name), name) for name in counts}
    unknown = [name for name in counts if meant[name] not in known]
    if unknown and len(unknown) == len(counts):
        raise UserError(f"the file has the labels {listed(unknown)}, but the model predicts {listed(classes)}")
    if unknown:
        note(f"the model cannot predict {listed(unknown)}, which count as missed")
    return meant.__getitem__


READERS = {"class": read_classes, "score": read_scores, "labels": read_label_lists, "tags": read_tags}
