"""Labels as people write them, turned into class numbers, scores, or lists of names. What is written is a label.

Each `read_` function changes the labels of a user's splits in place, and returns the classes. It is given those if a
model has fixed them, and the command's flags, which settle its doubts.
"""

import ast
import contextlib
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from shlex import quote
from typing import Any

from extras.finetuning.kinds import continuation
from extras.finetuning.settings import Settings
from extras.readers.conll import entity_tags
from extras.readers.spelling import label_key, label_name, spelling
from support.cli import UserError, listed, note
from support.examples import Example, Splits

Classes = Sequence[str]
# What may be a label, or may mean that there is none. -1 is in doubt only if it is rare.
PLACEHOLDER = re.compile(r"na|#?n/a|nan|null|-|_|-1|unsup(ervised)?|unlabell?ed", re.IGNORECASE)
RARE = 0.1  # of the rows
TICKS = {**dict.fromkeys(["1", "true", "yes"], True), **dict.fromkeys(["0", "false", "no"], False)}
NUMBER = re.compile(r"[-+]?(\d[\d.,]*|\.\d+)([Ee][-+]?\d+)?")
BRACKETED = re.compile(r"""\[(.*)\]|\{(.*)\}|(?:c|set)?\((?=['")]|[^ ][^,]*+,)(.*)\)""", re.DOTALL)
ITEM = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|-?\d+(?:\.\d*)?""")
UNCLOSED = re.compile(r"[\[({][^\[\](){}]+$")
FEW = 0.05  # of the rows
SEPARATORS = "|;,"  # between the labels in a cell
RARE_SEPARATORS = "# "  # which count only between names that also stand alone
STRUCTURE_ADVICE = (
    "holds spans or other structure, and no plain names. Convert an annotation tool's spans to a tag for each word, "
    'as CoNLL or as JSON Lines of "tokens" and "tags"'
)


def doubt(message: str, flag: str, is_overruled: object) -> None:
    """A guess changes no data. It stops the command, until its `flag` makes it a note."""
    if not is_overruled:
        raise UserError(f"{message}. To read it as it is, add {flag}")
    note(message)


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


def relabel(splits: Splits, convert: Callable[[Example], Any]) -> None:
    """In place, since a second copy of a large task would double its memory."""
    for examples in splits.values():
        for number, example in enumerate(examples):
            examples[number] = example._replace(label=convert(example))


def everyone(splits: Splits) -> Iterator[Example]:
    return (example for examples in splits.values() for example in examples)


def first_places(examples: Iterable[Example]) -> dict[str, str]:
    """Each different label that a row has alone, or as the tag of all its words; with the first such row."""
    places: dict[str, str] = {}
    for one in examples:
        if len(names := set(as_names(one.label))) == 1:
            places.setdefault(names.pop(), one.id)
    return places


def as_names(label: Any) -> list[str]:
    return label if isinstance(label, list) else [label] if label else []


def check_placeholders(splits: Splits, classes: Classes | None, flag: str, is_overruled: object) -> None:
    """`flag` makes them labels, but only those that the model is trained on."""
    train = splits.get("train", [])
    trained: Counter[str] = Counter()
    for name, count in Counter(name for one in train for name in as_names(one.label)).items():
        trained[label_name(name)] += count
    settled = {*map(label_name, classes or ()), *(["-1"] if trained["-1"] > RARE * trained.total() else [])}
    places = {label_name(name): where for name, where in first_places(chain(train, everyone(splits))).items()}
    doubted = [name for name in places if name not in settled and PLACEHOLDER.fullmatch(name)]
    if lacking := [name for name in doubted if name not in trained]:
        message = f"{places[lacking[0]]}: the model has no label {listed([*map(repr, lacking)])}"
        raise UserError(f"{message}. If that means no label, add {missing_flag(*lacking)}")
    if doubted:
        message = f"{places[doubted[0]]}: {listed([*map(repr, doubted)])} may be a label, or may mean no label"
        doubt(f"{message}. If it means no label, add {missing_flag(*doubted)}", flag, is_overruled)


def missing_flag(*values: str) -> str:
    return f"--missing-label {' '.join(quote(value[:40]) for value in values)}"


def distinct_names(spellings: Counter[str], key: Callable[[str], str], settings: Settings, kind: str) -> Classes:
    """Each spelling is a class, except that 1.0 is 1 in a column with no fractions."""
    has_fractions = any(re.fullmatch(r"-?\d+[.,]\d+", label_name(name)) for name in spellings)
    groups: dict[str, list[str]] = {}
    for name in sorted(filter(None, spellings)):
        groups.setdefault(key(name), []).append(name)
    classes = []
    for _, group in sorted(groups.items()):
        plain = label_name(group[0])
        if not has_fractions and len(set(group) - {plain}) <= 1 and all(label_name(name) == plain for name in group):
            group = [plain]
        if len(group) > 1:
            message = f"the training rows have {listed([*map(repr, group)])}. If they are one label, write them alike"
            doubt(message, f"--kind {kind}", settings.kind)
        classes += group
    if len(classes) < 2:
        raise UserError(f"the training file needs at least two different labels, and has {classes}")
    return tuple(classes)


def respellings(splits: Splits, classes: Classes, key: Callable[[str], str]) -> dict[str, str]:
    """From each name to its class. One that is no class gets the only class that has its `key`, or else stays."""
    by_key: dict[str, list[str]] = {}
    for name in classes:
        by_key.setdefault(key(name), []).append(name)
    meant = {}
    for name in dict.fromkeys(name for one in everyone(splits) for name in as_names(one.label)):
        alike = by_key.get(key(name), [])
        meant[name] = alike[0] if len(alike) == 1 else name
    if respelt := [f"{name!r} as {to!r}" for name, to in meant.items() if label_name(name) != label_name(to)]:
        note(f"labels that the model spells otherwise are scored as its own: {listed(respelt)}")
    return meant


def respell_lists(splits: Splits, classes: Classes, key: Callable[[str], str]) -> None:
    """A name that is no class stays, and can only be missed."""
    meant = respellings(splits, classes, key)
    relabel(splits, lambda one: one.label and [meant[name] for name in one.label])
    if unknown := sorted(set(meant.values()) - set(classes)):
        if len(unknown) == len(meant):
            raise UserError(f"the file has the labels {listed(unknown)}, but the model predicts {listed(classes)}")
        note(f"the model cannot predict {listed(unknown)}, which count as missed")


# One class a row.


def read_classes(splits: Splits, classes: Classes | None, settings: Settings) -> Classes:
    for where, _, _, label in everyone(splits):
        if isinstance(label, list | dict):
            raise UserError(f"{where}: {structure_in(str(label)) or 'a row has one class, and no list'}")
    relabel(splits, lambda one: spelling(one.label) or None)
    check_placeholders(splits, classes, "--kind class", settings.kind)
    advice = ""
    if classes is None:
        spellings = Counter(one.label for one in splits["train"] if one.label)
        classes = distinct_names(spellings, label_key, settings, "class")
        if not settings.kind:
            check_classes(spellings, first_places(splits["train"]))
            if advice := other_kind(classes):
                note(f"each label is taken as a class of its own{advice}")
    meant = respellings(splits, classes, label_key)
    number_of = {name: number for number, name in enumerate(classes)}
    for name, where in first_places(everyone(splits)).items():
        if meant[name] not in number_of:
            unknown = f"{where}: unknown label {name[:40]!r}; the classes are {listed(classes)}"
            raise UserError(f"{unknown}. If it means no label, add {missing_flag(name)}{advice}")
    relabel(splits, lambda one: one.label and number_of[meant[one.label]])
    return classes


def structure_in(cell: str) -> str | None:
    """What is wrong with a cell that is more than one name."""
    if is_nested(cell):
        return f"{cell[:40]} {STRUCTURE_ADVICE}"
    is_list = as_list(cell) is not None or "," in (inside(cell) or "")
    return f"{cell[:40]} is a list: for several labels, add --kind labels" if is_list else None


def check_classes(counts: Counter[str], places: dict[str, str]) -> None:
    """Labels that suggest another kind of task, or a slip."""
    doubts = {name: structure_in(name) for name in counts}
    words = {word for name in counts for word in name.split()}
    if "O" in words and entity_tags(words) - {"O"}:
        advice = "Add --kind tags, with --group-column NAME if a row is one word"
        doubts[next(iter(counts))] = f"the labels look like the tags of single words. {advice}"
    if name := joined_name(list(counts), SEPARATORS + RARE_SEPARATORS):
        doubts[name] = f"{name[:40]!r} is made of other labels: add --kind labels, or --kind score if it is a number"
    numbers = Counter({name: count for name, count in counts.items() if NUMBER.fullmatch(name)})
    if 0 < (few := min(numbers, counts - numbers, key=Counter.total)).total() <= FEW * counts.total():
        name = next(iter(few))
        odd = f"the label is {name[:40]!r}, where nearly all are {'words' if few is numbers else 'numbers'}"
        doubts[name] = doubts[name] or f"{odd}. Mend it, or add {missing_flag(name)}"
    for name, message in doubts.items():
        if message:
            doubt(f"{places[name]}: {message}", "--kind class", is_overruled=False)


def other_kind(classes: Classes) -> str:
    """A further sentence for a message, if the classes may be none."""
    if len(classes) > 2 and all(map(NUMBER.fullmatch, classes)) and not any(name.count(",") > 1 for name in classes):
        or_lists = ", or --kind labels if commas divide labels" if any("," in name for name in classes) else ""
        return f". If they are amounts or ratings, add --kind score{or_lists}"
    if several := [name for name in classes if re.search(r"\w\s*[|;,+/]\s*\w|^\d+( \d+)+$", name)]:
        return f". If {several[0][:40]!r} is several labels, add --kind labels"
    return ""


# A number a row.


def read_scores(splits: Splits, classes: Classes | None, settings: Settings) -> Classes:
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
        if not (text := spelling(example.label)):
            return None
        if with_commas and isinstance(example.label, str):
            text = text.replace(",", "") if may_be_thousands else text.replace(".", "").replace(",", ".")
        with contextlib.suppress(ValueError):
            if abs(score := float(text)) < 1e30:
                return score
        cell = spelling(example.label)
        advice = f"If it means no label, add {missing_flag(cell)}"
        raise UserError(f"{example.id}: the score {cell[:40]!r} is not a plain number below 1e30. {advice}")

    relabel(splits, convert)
    if "train" in splits and len({example.label for example in splits["train"]} - {None}) < 2:
        raise UserError("the training file needs at least two different scores")
    return ()


# Several labels a row.


def ticked(where: str, cells: dict[str, str]) -> list[str]:
    """The labels of a row that has a 0/1 column for each."""
    for name, cell in cells.items():
        if cell.casefold() not in TICKS:
            advice = f". If the row has no labels, add {missing_flag(cell)}" if cell else ""
            raise UserError(f"{where}: the column {name!r} holds {cell[:40]!r}, where it should hold 0 or 1{advice}")
    return [name for name, cell in cells.items() if TICKS[cell.casefold()]]


def read_label_lists(splits: Splits, classes: Classes | None, settings: Settings) -> Classes:
    """A cell is a list, a list of 0s and 1s, or names between the first of | ; , that the column uses.

    Such names always need --kind, so what settles a doubt about a missing label is --missing-label itself.
    """
    bare = {split: [one for one in examples if isinstance(one.label, str)] for split, examples in splits.items()}
    cells = {"": ""} | first_places(everyone(bare))  # each different one is read once
    texts = [cell for cell in cells if as_list(cell) is None]
    numbers_only = all(re.fullmatch(r"[\d ]*", text) for text in texts)
    signs = [sign for sign in SEPARATORS if any(sign in text for text in texts)]
    signs = signs or [sign for sign in RARE_SEPARATORS if joined_name(texts, sign)]
    separator = next(iter(signs), " " if numbers_only else "|")
    if any(separator in text for text in texts):
        print(f"labels are divided by {separator!r}")

    def names_in(cell: object, where: str) -> list[str] | None:
        if cell is None or cell != cell:
            return None
        if (items := as_list(cell)) is None:
            items = (inside(cell) or str(cell)).split(separator)
            if is_nested(str(cell)) or any(inside(item) or UNCLOSED.search(item) for item in items):
                raise UserError(f"{where}: {str(cell)[:40]} {STRUCTURE_ADVICE}")
        return list(filter(None, names_of(items, where)))

    read = {cell: names_in(cell, where) for cell, where in cells.items()}
    in_lists = [name for cell, names in read.items() for name in names or () if name != spelling(cell)]
    is_settled = settings.missing_label is not None
    check_placeholders(bare, [*(classes or ()), *in_lists], "--missing-label with no value", is_settled)
    for examples in splits.values():
        check_empty_cells(examples, is_settled)

    relabel(splits, lambda one: read[one.label] if isinstance(one.label, str) else names_in(one.label, one.id))
    if is_ticks([one for one in everyone(splits) if one.label]):
        print("each list of 0s and 1s is read as a flag for each label, and the labels are numbered from 0")
        relabel(
            splits, lambda one: one.label and [str(at) for at, name in enumerate(one.label) if TICKS[label_key(name)]]
        )
    for split, examples in splits.items():
        if not any(example.label for example in examples):  # an empty column, as in a file to be labelled
            splits[split] = [example._replace(label=None) for example in examples]
    if classes is None:
        spellings = Counter(name for one in splits["train"] for name in one.label or ())
        found = distinct_names(spellings, label_key, settings, "labels")
        classes = sorted(found, key=int) if all(map(str.isdecimal, found)) else found
        if name := joined_name(classes, SEPARATORS):
            note(f"{name[:40]!r} is read as one label. If it is several, divide them as the other rows do")
    respell_lists(splits, classes, label_key)
    relabel(splits, lambda one: one.label and list(dict.fromkeys(one.label)))
    return classes


def check_empty_cells(examples: Sequence[Example], is_settled: bool) -> None:
    """An empty cell says that none of the labels applies. If most are empty, their rows may just be unlabelled."""
    empty = [one.id for one in examples if isinstance(one.label, str) and not one.label.strip()]
    if 0 < len(empty) < len(examples):
        counts = f"{len(empty):,} of {len(examples):,} label cells are empty, which says that no label applies"
        message = f"{empty[0]}: {counts}. If those rows are not labelled yet, add {missing_flag('')}"
        doubt(message, "--missing-label with no value", is_settled or len(empty) <= len(examples) / 2)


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


# A tag a word.


def read_tags(splits: Splits, classes: Classes | None, settings: Settings) -> Classes:
    check_placeholders(splits, classes, "--kind tags", settings.kind)
    if classes is None:
        counts = Counter(tag for example in splits["train"] for tag in example.label or ())
        found = distinct_names(counts, str.casefold, settings, "tags")
        classes = sorted({*found, *map(continuation, found)})
        if all(map(str.isdecimal, classes)) and max(counts.values()) > counts.total() / 2:
            numbers = f"{splits['train'][0].id}: the tags are numbers, so only their accuracy can be scored"
            advice = "Put their names beside the file, in the Hub's dataset_info.json or a line each in labels.txt"
            doubt(f"{numbers}. {advice}", "--kind tags", settings.kind)
    respell_lists(splits, classes, str.casefold)
    return classes


READERS = {"class": read_classes, "score": read_scores, "labels": read_label_lists, "tags": read_tags}
