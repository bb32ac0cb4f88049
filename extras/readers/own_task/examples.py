"""From a table's rows to examples, with each label as it is written."""

import contextlib
import math
import re
from collections.abc import Collection, Iterator, Sequence
from itertools import tee
from shlex import quote
from typing import Any

from extras.finetuning.kinds import NEXT_WORD
from extras.finetuning.settings import Settings
from extras.readers.conll import entity_tags, split_words
from extras.readers.own_task import labels
from extras.readers.own_task.columns import LABELS, Roles, Schema
from extras.readers.own_task.labels import doubt
from extras.readers.own_task.reading import Table, name_in, tag_names
from extras.readers.spelling import label_name, spelling
from extras.readers.splits import split_of
from extras.readers.tables import picked
from support.cli import UserError, counted, note
from support.examples import Example, as_text, tidy


def examples_of(
    table: Table, roles: Roles, schema: Schema, settings: Settings, numbers: Iterator[int]
) -> Iterator[tuple[int, Any, Example]]:
    """Each with its row's place, which is the next of the `numbers`, and with the split that its row names, if any."""
    records, again = tee(counted(table.records(), f"reading {table.path.name}"))
    places = (place for (_, fields), place in zip(again, numbers, strict=False) if fields)
    columns = roles.required | roles.optional
    names = tag_names(table.path, name_in(table, columns["label"])) if schema.kind == "tags" else {}
    missing = set(map(label_name, settings.missing_label or ()))
    found = []
    for place, (where, cells) in zip(places, picked(records, [*columns.values()], len(roles.required)), strict=True):
        row = dict(zip(columns, cells, strict=True))
        if schema.kind == "tags":
            example = tagged_words(where, row["text"], row["label"], names, missing)
            if not example.text and example.label is None:  # it has no word to tag
                continue
        else:
            second = None if row.get("second text") is None else tidy(row["second text"], where)
            example = Example(where, tidy(row["text"], where), second, label_in(row, where, schema, missing))
        found.append(example)
        yield place, split_named(where, row["split"]) if "split" in row else None, example
    if found:
        check_filled(table, found, roles, schema)
    if schema.kind == "tags":
        check_tags(found, table.is_by_word, settings)
    elif len(found) > 1 and not table.path.is_dir():
        check_first_row(found, table.names[0] != "1", schema, settings)
        check_last_row(found, name_in(table, columns.get("label", ())), settings)


def label_in(row: dict[str, Any], where: str, schema: Schema, missing: Collection[str]) -> Any:
    """None if it is one of the `missing` values."""
    if not schema.labels[1:]:
        return None if missing and label_name(row["label"]) in missing else row["label"]
    cells = {name: label_name(row[f"label:{name}"]) for name, *_ in schema.labels}
    return None if all(cell in missing or not cell for cell in cells.values()) else labels.ticked(where, cells)


def tagged_words(where: str, text: object, label: object, names: dict[str, str], missing: Collection[str]) -> Example:
    """`names` are those of numbered tags. A text that has tags is split at spaces, and raw text at punctuation too."""
    tags = labels.as_list(label)
    if tags is None:
        tags = spelling(label).split()
    tags = [names.get(name, name) for name in map(label_name, labels.names_of(tags, where))]
    words = labels.as_list(text)
    if words is None:
        words = as_text(text, where).split() if tags else split_words(tidy(text, where))
    is_labelled = any(tag and tag not in missing for tag in tags)
    if is_labelled and (len(tags) != len(words) or not all(tags)):
        advice = f". If it is not labelled, add {labels.missing_flag(tags[0])}" if len(tags) == 1 else ""
        raise UserError(f"{where}: {len(words)} word(s) but {sum(map(bool, tags))} tag(s){advice}")
    text = NEXT_WORD.join(" ".join(tidy(word, where).split()) for word in words)
    return Example(where, text, None, tags if is_labelled else None)


def check_tags(found: Sequence[Example], is_by_word: bool, settings: Settings) -> None:
    """Among BIO tags, any other may be mistyped."""
    well_formed = entity_tags(tag for example in found for tag in example.label or ())
    for where, text, _, tags in found if well_formed else ():
        for place, tag in enumerate(tags or ()):
            if tag not in well_formed and not labels.PLACEHOLDER.fullmatch(tag):
                if is_by_word and (start := re.fullmatch(r"(.* )(\d+)", where)):
                    where = f"{start[1]}{int(start[2]) + place}"
                word = text.split(NEXT_WORD)[place]
                message = f"{where}: {word[:40]!r} has the tag {tag[:40]!r}, among BIO tags. If that is a slip, mend it"
                return doubt(message, "--kind tags", settings.kind)


def split_named(where: str, cell: object) -> str:
    name = str(cell[0] if isinstance(cell, list) and cell else cell)
    if not (split := split_of(name)):
        advice = "write one of those. If the column names no splits, add --split-column ''"
        raise UserError(f"{where}: the split {name[:40]!r} is not train, dev or test: {advice}")
    return split


def check_filled(table: Table, found: Sequence[Example], roles: Roles, schema: Schema) -> None:
    """A column that is nearly empty is most often the wrong one, so it is used only if a flag names it."""
    for role, is_named in {"text": schema.texts, "label": schema.labels}.items():
        empty = [one.id for one in found if not spelling(getattr(one, role))]
        name = name_in(table, roles.required.get(role, ()))
        share = f"{len(empty):,} of {len(found):,} rows"
        if role == "text" and len(empty) == len(found):
            raise UserError(f"{table.path}: the column {name!r} is empty in every row")
        if name and not is_named and 0.9 * len(found) < len(empty) < len(found):
            advice = f"Name another column, or confirm this one with --{role}-column {quote(name)}"
            raise UserError(f"{empty[0]}: the column {name!r} is empty in {share}. {advice}")
        if role == "text" and empty:
            note(f"{empty[0]}: the column {name!r} is empty in {share}")


def check_first_row(found: Sequence[Example], has_header: bool, schema: Schema, settings: Settings) -> None:
    """A header, a title or a row of units would be a class with one example."""
    first, *others = found
    label = spelling(first.label)
    if schema.kind == "score" or not label or (has_header and first.text):
        return
    below = {spelling(other.label) for other in others}
    if label not in below and (label.casefold() in LABELS or len(below) < len(others) / 2):
        advice = "If it is a header, give the columns by name; if it is a title or a row of units, remove it"
        doubt(
            f"{first.id}: no other row has the label {label[:40]!r}. {advice}", f"--kind {schema.kind}", settings.kind
        )


def check_last_row(found: Sequence[Example], column: str | None, settings: Settings) -> None:
    """A total is told by its number alone, whatever its text."""
    *others, last = found
    with contextlib.suppress(TypeError, ValueError):
        amounts = [float(other.label or 0) for other in others]
        if len(others) > 5 and math.isclose(float(last.label), sum(amounts)) and sum(amounts) > max(amounts):
            message = f"{last.id}: its label is the sum of all those above. If the row is a total, remove it"
            doubt(message, f"--label-column {quote(str(column))}", settings.label_column)
