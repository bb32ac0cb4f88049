"""From a table's rows to examples, with each label as it is written; and the rows that are no examples."""

import contextlib
import math
import re
from collections.abc import Iterator, Sequence
from itertools import tee
from typing import Any

from extras.conll import entity_tags
from extras.own_task import labels
from extras.own_task.columns import FIRSTS, LABELS, Asked, Roles
from extras.own_task.kinds import NEXT_WORD
from extras.own_task.reading import Table, name_in, tag_names
from support.cli import UserError, counted, note
from support.examples import Example, as_text, check_top, label_name, tidy
from support.splits import split_of
from support.tables import picked

TOTAL = re.compile(r"((grand |sub)?totals?|sum|average|mean)?\W*", re.IGNORECASE)  # the text of such a row, if any


def examples_of(table: Table, roles: Roles, asked: Asked, numbers: Iterator[int]) -> Iterator[tuple[int, Any, Example]]:
    """Each with its row's place, which is the next of the `numbers`, and with the split that its row names, if any."""
    records, again = tee(counted(table.records(), f"reading {table.path.name}"))
    places = (place for (_, fields), place in zip(again, numbers, strict=False) if fields)
    columns = roles.required | roles.optional
    names = tag_names(table.path, name_in(table, columns["label"])) if asked.kind == "tags" else {}
    found = []
    for place, (where, cells) in zip(places, picked(records, [*columns.values()], len(roles.required)), strict=True):
        row = dict(zip(columns, cells, strict=True))
        if asked.kind == "tags":
            found.append(tagged_words(where, row["text"], row["label"], names))
        else:
            second = None if row.get("second text") is None else tidy(row["second text"], where)
            label = labels.ticked(where, row, asked.labels) if asked.labels[1:] else row["label"]
            found.append(Example(where, tidy(row["text"], where), second, label))
        yield place, split_named(where, row["split"]) if "split" in row else None, found[-1]
    if found:
        check_filled(table, found, roles, asked)
    if asked.kind == "tags":
        check_tags(found, table.is_by_word)
    elif len(found) > 1 and not table.path.is_dir():
        check_ends(found, asked, has_header=table.names[0] != "1")


def tagged_words(where: str, text: object, label: object, names: dict[str, str]) -> Example:
    """`names` are those of numbered tags."""
    words = labels.as_list(text)
    if words is None:
        words = as_text(text, where).split()
    if not words:
        raise UserError(f"{where}: a sentence has no words")
    tags = labels.as_list(label)
    if tags is None:
        tags = [] if label is None else str(label).split()
    tags = [names.get(name, name) for name in map(label_name, labels.names_of(tags, where))]
    if any(tags) and (len(tags) != len(words) or not all(tags)):
        raise UserError(f"{where}: {len(words)} word(s) but {sum(map(bool, tags))} tag(s)")
    text = NEXT_WORD.join(" ".join(tidy(word, where).split()) for word in words)
    return Example(where, text, None, None if set(tags) <= {"_", ""} else tags)


def check_tags(found: Sequence[Example], is_by_word: bool) -> None:
    """One mistyped tag would turn the score from entity F1 into accuracy."""
    well_formed = entity_tags(tag for example in found for tag in example.label or ())
    for where, text, _, tags in found if well_formed else ():
        for place, tag in enumerate(tags or ()):
            if tag not in well_formed:
                if is_by_word and (start := re.fullmatch(r"(.* )(\d+)", where)):
                    where = f"{start[1]}{int(start[2]) + place}"
                word = text.split(NEXT_WORD)[place]
                raise UserError(f"{where}: {word[:40]!r} has the tag {tag[:40]!r}, among BIO tags such as O: mend it")


def split_named(where: str, cell: object) -> str:
    name = str(cell[0] if isinstance(cell, list) and cell else cell)
    if not (split := split_of(name)):
        raise UserError(f"{where}: the split {name[:40]!r} is not train, dev or test: write one, or remove such rows")
    return split


def is_blank(cell: object) -> bool:
    return cell is None or not str(cell).strip()


def check_filled(table: Table, found: Sequence[Example], roles: Roles, asked: Asked) -> None:
    """A column that is nearly empty is most often the wrong one, so it is used only if a flag names it."""
    for role, is_named in {"text": asked.texts, "label": asked.labels}.items():
        empty = [one.id for one in found if is_blank(getattr(one, role))]
        name = name_in(table, roles.required.get(role, ()))
        share = f"{len(empty):,} of {len(found):,} rows"
        if role == "text" and len(empty) == len(found):
            raise UserError(f"{table.path}: the column {name!r} is empty in every row")
        if name and not is_named and 0.9 * len(found) < len(empty) < len(found):
            advice = f"Name another column, or confirm this one with --{role}-column {name}"
            raise UserError(f"{empty[0]}: the column {name!r} is empty in {share}. {advice}")
        if role == "text" and empty:
            note(f"{empty[0]}: the column {name!r} is empty in {share}")


def check_ends(found: Sequence[Example], asked: Asked, has_header: bool) -> None:
    """A header or a title above the rows, and a total below them, would be read as examples."""
    first, *others = found
    if not has_header and isinstance(first.label, str) and all(first.label != other.label for other in others):
        if first.label.strip().casefold() in LABELS or first.text.casefold() in FIRSTS:
            raise UserError(f"{first.id} shows that the file has a header: give its columns by name")
        if len({str(other.label) for other in others}) < len(others) / 2:
            note(f"only the first row has the label {first.label[:40]!r}. If that is a header, give columns by name")
    # Of the rest, an example with no label is left out and counted. With several labels, it would count as having none.
    needs_label = asked.kind == "labels" and not has_header
    check_top(found, lambda one: not one.text or (needs_label and is_blank(one.label)))

    *others, last = found
    is_total = bool(TOTAL.fullmatch(last.text)) and not any(TOTAL.fullmatch(other.text) for other in others)
    with contextlib.suppress(TypeError, ValueError):
        amounts = [float(other.label or 0) for other in others]
        is_total |= len(others) > 5 and math.isclose(float(last.label), sum(amounts)) and sum(amounts) > max(amounts)
    if is_total and (asked.kind == "labels" or not is_blank(last.label)):
        raise UserError(f"{last.id} looks like a total, and not like an example: remove it, or move it off the end")
