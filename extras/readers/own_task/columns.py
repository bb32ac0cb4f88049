"""What kind of task a table holds, and which column is which: by the flags, else by the usual names. Doubt stops it."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from pathlib import Path
from shlex import quote
from typing import NamedTuple

from extras.finetuning.settings import Settings
from extras.readers import conll
from extras.readers.conll import TAGS, WORDS
from extras.readers.own_task.labels import as_list
from extras.readers.own_task.reading import Table, name_in, open_table
from extras.readers.splits import split_of
from extras.readers.tables import CONLL_FORMATS, Columns, format_of
from support.checkpoint import Checkpoint
from support.cli import UserError, listed, note

# Usual names, for when no flag gives the columns.
FIRSTS = ("text", "sentence", "text1", "sentence1", "text_a", "sentence_a", "premise", "question1")
SECONDS = ("text2", "text_pair", "sentence2", "text_b", "sentence_b", "hypothesis", "question2")
LABELS = ("label", "labels")
GROUPS = ("sentence_id", "sent_id", "sentence_idx", "sentence #", "sentence")
USUAL: dict[str | None, tuple[Sequence[str], Sequence[str]]] = {  # by kind: of the text and of the label
    None: (FIRSTS + WORDS, LABELS + TAGS),
    "class": (FIRSTS, LABELS),
    "labels": (FIRSTS, LABELS),
    "score": (FIRSTS, (*LABELS, "score")),
    "tags": (WORDS, TAGS),
}
NEARLY_EMPTY = 0.02  # of the words


class Roles(NamedTuple):
    """For each role, the names that its column may have."""

    required: dict[str, Sequence[str]]
    optional: dict[str, Sequence[str]]


@dataclass(frozen=True)
class Schema:
    """A task's kind and columns, by the flags. With --eval-only, the model's come before the usual ones."""

    kind: str | None
    texts: Sequence[Sequence[str]]
    labels: Sequence[Sequence[str]]
    group: str | None
    split: str | None
    finds_split: bool  # whether to look for that column, if no flag names it

    @classmethod
    def of(cls, settings: Settings, ckpt: Checkpoint) -> "Schema":
        texts = settings.text_column
        labels = settings.label_column
        names = [*texts, *labels, *filter(None, [settings.split_column, settings.group_column])]
        if len(set(names)) < len(names) or "0" in names:
            raise UserError("the flags must name different columns, whose numbers start at 1")
        group = settings.group_column
        columns = [[name] for name in texts], [[name] for name in labels]
        finds_split = settings.split_column is None and not settings.eval_only
        schema = cls(settings.kind, *columns, group, settings.split_column, finds_split)
        if settings.eval_only:
            schema = schema.as_trained(ckpt)
        for kind, flag, is_given in [("labels", "--label-column A B", labels[1:]), ("tags", "--group-column", group)]:
            if is_given and schema.kind not in (None, kind):
                raise UserError(f"{flag} goes with --kind {kind}")
            schema = replace(schema, kind=kind) if is_given else schema
        if len(texts) > (1 if schema.kind == "tags" else 2):
            raise UserError("--text-column takes one column, or two for pairs of texts, which have no tags")
        return schema

    def as_trained(self, ckpt: Checkpoint) -> "Schema":
        head = ckpt.head
        if head.kind not in ("sequence", "token"):
            raise UserError("--eval-only needs a model fine-tuned for custom, and this one has no such head")
        kind = "class" if len(head.labels or ()) > 1 else "score"
        if head.kind == "token" or head.multi_label:
            kind = "labels" if head.multi_label else "tags"
        if self.kind not in (None, kind):
            raise UserError(f"this model was fine-tuned for --kind {kind}: leave --kind out")
        texts = ckpt.settings.get("text_column") or ()
        labels = ckpt.settings.get("label_column") or ()
        if any(name.isdecimal() for name in [*texts, *labels]):
            return replace(self, kind=kind)
        texts = [[name, *usual] for name, usual in zip(texts, (USUAL[kind][0], SECONDS), strict=False)]
        labels = [[name] if labels[1:] else [name, *USUAL[kind][1]] for name in labels]
        return replace(self, kind=kind, texts=self.texts or texts, labels=self.labels or labels)

    def wanted(self, needs_labels: bool) -> Columns:
        """The columns that a file must have."""
        text, label = USUAL[self.kind]
        return [*(self.texts or [text]), *((self.labels or [label]) if needs_labels else [])]

    def open(self, path: Path, needs_labels: bool, encoding: str | None) -> Table:
        named = [names[0] for names in (*self.texts, *self.labels)]
        kind = "class" if self.group else self.kind  # a table with a word a row is read as any other table is
        return open_table(path, self.wanted(needs_labels), named, kind, encoding)


def kind_of(table: Table, schema: Schema) -> str:
    """class, unless the table's form leaves no doubt."""
    if table.is_by_word:
        if format_of(table.path) not in CONLL_FORMATS and not entity_columns(table):
            raise UserError(f"{table.path} looks like CoNLL: add --kind tags, or --kind class if a line is an example")
        return "tags"
    text, *_, label = (name_in(table, names) for names in schema.wanted(needs_labels=True))
    word = text if schema.texts else name_in(table, WORDS)
    pairs = [(as_list(row.get(word or "")), as_list(row.get(label or "")) or ()) for row in table.sample]
    if pairs and all(words is not None and (word == text or len(words) == len(tags)) for words, tags in pairs):
        return "tags"
    has_only_words = not schema.texts and not name_in(table, FIRSTS)
    if has_only_words and name_in(table, GROUPS) and group_column(table, replace(schema, kind="tags")):
        return "tags"
    labels = table.cells(label)
    lists = sum(as_list(label) is not None for label in labels)
    return "labels" if any(isinstance(label, list) for label in labels) or lists > len(labels) / 2 else "class"


def group_column(table: Table, schema: Schema) -> str | None:
    """The column that names each word's sentence, if the table has a word a row."""
    if table.is_by_word:
        if (group := name_in(table, GROUPS)) and any(len(set(cells) - {""}) > 1 for cells in table.cells(group)):
            raise UserError(f"{table.path} has no empty line after each sentence: add --group-column {quote(group)}")
        return None
    words = table.cells(name_in(table, schema.wanted(needs_labels=False)[0]))
    longer = sum(as_list(word) is not None or len(str(word).split()) > 1 for word in words)
    if schema.kind != "tags" or longer >= len(words) / 10:
        return None
    if not name_in(table, GROUPS) and len(words) > 20 and table.cells(name_in(table, schema.wanted(True)[-1])):
        advice = "add --group-column NAME for the column that names its sentence, or save the file as CoNLL"
        raise UserError(f"{table.path} has one word a row: {advice}")
    return name_in(table, GROUPS)


def roles_in(table: Table, schema: Schema, needs_labels: bool, is_main: bool) -> Roles:
    """Prints what it has chosen. Only the main file may name splits, and only it must leave no doubt."""
    text, label = USUAL[schema.kind]
    if table.is_by_word and table.names[:1] == ["1"] and not schema.group:
        text, label = conll_columns(table, is_doubted=is_main and not schema.labels)
    elif is_main and schema.kind != "tags":
        check_no_rival(table, "text", () if schema.texts else text)
        check_no_rival(table, "label", () if schema.labels else label)
        if not schema.labels and {"accept", "reject"} <= set(map(str, table.cells("answer"))):  # as Prodigy exports
            advice = "keep only the accepted rows, or add --label-column answer to learn which those are"
            advice += f". To read it as it is, add --label-column {quote(name_in(table, label) or 'label')}"
            raise UserError(f"{table.path} has labels that its column 'answer' rejects: {advice}")
    roles = Roles({"text": schema.texts[0] if schema.texts else text}, {})
    labelled = roles.required if needs_labels else roles.optional
    if schema.labels[1:]:
        labelled.update({f"label:{names[0]}": names for names in schema.labels})
    else:
        labelled["label"] = schema.labels[0] if schema.labels else label
    if schema.texts[1:]:
        roles.required["second text"] = schema.texts[1]
    elif not schema.texts and schema.kind != "tags":
        roles.optional["second text"] = SECONDS

    used = {role: name_in(table, names) for role, names in (roles.required | roles.optional).items()}
    split = schema.split or (split_column(table, used.values()) if schema.finds_split else None)
    if is_main and split:
        roles.required["split"] = [split]
        used["split"] = name_in(table, [split])
    used["sentence"] = schema.group and name_in(table, [schema.group])
    unused = [repr(name) for name in table.names if name not in used.values()]
    chosen = ", ".join(f"{role.partition(':')[0]} from {name[:60]!r}" for role, name in used.items() if name)
    print(f"{table.path}: {chosen}{f'; left out: {listed(unused, 30)}' if unused else ''}")
    return roles


def split_column(table: Table, taken: Collection[str | None]) -> str | None:
    """A column with no other role, most of whose cells name a split."""
    for name in table.names:
        cells = [cell[0] if table.is_by_word else cell for cell in table.cells(name)]
        if name not in taken and sum(bool(split_of(cell)) for cell in cells) > len(table.sample) / 2:
            return name
    for name in table.names:
        if name not in taken and re.match(r"split|is.?(train|val|test)", name, re.IGNORECASE):
            note(f"{table.path}: the column {name!r} does not say train, dev or test, so it splits nothing")
    return None


def check_no_rival(table: Table, role: str, usual: Sequence[str]) -> None:
    present = dict.fromkeys(filter(None, (name_in(table, [name]) for name in usual)))
    for one, other in combinations(present, 2):
        if any(row[one] != row[other] for row in table.sample if one in row and other in row):
            advice = f"add --{role}-column {quote(one)} or --{role}-column {quote(other)}"
            raise UserError(f"{table.path} has both {one!r} and {other!r}: {advice}")


def entity_columns(table: Table) -> dict[str, list[str]]:
    """Of a CoNLL file, each with its tags other than O."""
    columns = {name: [str(tag) for tags in table.cells(name) for tag in tags] for name in table.names[1:]}
    return {name: [tag for tag in tags if tag != "O"] for name, tags in columns.items() if conll.entity_tags(tags)}


def conll_columns(table: Table, is_doubted: bool) -> tuple[Sequence[str], Sequence[str]]:
    """The word is first, or follows its number or tag. The tag is the last BIO column; else UPOS, or the last."""
    firsts = [cell for cells in table.cells("1") for cell in cells]
    is_numbered = conll.is_numbered(firsts, len(table.names))
    word, *others = table.names[is_numbered:]
    marked = entity_columns(table)
    if not marked and len(others) == 1 and conll.entity_tags(firsts):
        return others, [word]
    if not marked:
        return [word], ["4"] if is_numbered and len(table.names) == 10 else others[-1:] or TAGS
    *rivals, last = marked
    types = {tag[2:] for tag in marked[last]}
    for rival in rivals if is_doubted else []:
        is_nearly_empty = len(marked[last]) < min(NEARLY_EMPTY * len(firsts), len(marked[rival]))
        if is_nearly_empty or any(tag[2:] in types for tag in marked[rival] if tag[2:]):
            counts = f"column {rival} tags {len(marked[rival]):,} words and column {last} tags {len(marked[last]):,}"
            raise UserError(f"{table.path}: {counts}. Add --label-column {rival} or --label-column {last}")
    return [word], [last]
