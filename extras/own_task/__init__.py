"""--task custom: from a user's flags and files to a task, with an account of what was made of them."""

import hashlib
import random
from bisect import bisect
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from extras import conll, predicting
from extras.other_tokenizers import adding_spaces, needs_spaces
from extras.own_task import labels
from extras.own_task.files import FIRSTS, LABELS, SECONDS, OwnFiles
from extras.own_task.kinds import NEXT_WORD, fitted_kind
from extras.tables import read_records
from finetune import ACCURACY, GLUE_RECIPE, Classes
from support import tables
from support.benchmarks import Example, Paths, Splits, check_labelled, list_splits, subfolder
from support.checkpoint import Checkpoint, Head
from support.cli import UserError, listed, note
from support.files import write_json
from support.jobs import DownstreamTask, Job
from support.tokenizer import Tokenizer

HELD_OUT_SEED = 0
HELD_OUT_SHARE = 0.1


class OwnTask(DownstreamTask):
    """Its kind, metrics and classes are known only once its files are read."""

    def rehearsal_settings(self, asked: Any) -> dict[str, Any]:
        return {} if asked.eval_only else super().rehearsal_settings(asked)  # a user's file is labelled whole

    def read(self, settings: Any, source: Checkpoint, glue: Collection[str], is_only: bool) -> Job:
        paths = find_files(settings)
        files = files_for(settings, source, next(iter(paths.values()))[0])
        splits, classes = read_splits(paths, files, settings, source.head)
        kind, metrics = fitted_kind(files.kind, classes, splits.get("train", []))
        task = replace(self, kind=kind, metrics=metrics, classes=classes, files=files)
        job = Job(task, replace(settings, kind=files.kind), source, splits, paths, {"kind": files.kind})
        if files.kind != "tags" or settings.eval_only or not needs_spaces(tokenizer := Tokenizer(source.tokenizer)):
            return job
        # A tagger is called on split words. It keeps a tokenizer that spaces them as they were in its training.
        source = replace(source, tokenizer=adding_spaces(tokenizer).definition())
        return replace(job, source=source, variant={"spacing of words": "each after a space"}, formers=[job])

    def finish(self, job: Job, folder: Path) -> None:
        if "dev" not in job.paths:
            how = {"files": list(map(str, job.paths["train"])), "seed": HELD_OUT_SEED, "share": HELD_OUT_SHARE}
            write_json(folder / "split.json", how | {"dev_rows": [int(example.id) for example in job.examples["dev"]]})
        predicting.write_best_predictions(job, folder)


TASK = OwnTask("custom", "Custom", Classes(), [ACCURACY], (), OwnFiles(), GLUE_RECIPE)


def read_splits(paths: Paths, files: OwnFiles, settings: Any, head: Head) -> labels.Read:
    splits: Splits = {}
    places = {}  # of each example among its files' rows, which include the empty ones
    for split, split_paths in paths.items():
        needs_labels = "train" in paths and split != "test"
        rows = [row for path in split_paths for row in files.examples(path, needs_labels)]
        splits[split] = [row for row in rows if row]
        places[split] = [place for place, row in enumerate(rows) if row]
        del rows
    check_texts(splits, paths, files, head.texts if settings.eval_only else None)
    describe_columns(files)
    if splits.get("train") and files.label and files.label[0].isdecimal():
        check_no_header(splits, paths)

    fixed = tuple(head.labels or ()) if settings.eval_only else None
    splits, classes = labels.READERS[files.kind](splits, fixed, bool(settings.kind))
    for split, examples in splits.items():
        for number, place in enumerate(places[split]):
            examples[number] = examples[number]._replace(id=str(place))
    check_labelled(TASK.name, splits, paths)
    if "train" in splits:
        describe_labels(splits["train"], classes)
    return splits if "dev" in splits else with_dev_set(splits, paths), classes


def find_files(settings: Any) -> Paths:
    """A lone file is there to train on, or with --eval-only to be labelled."""
    if settings.data is None:
        raise UserError("--task custom needs --data: a file, or a folder with train and optionally dev and test files")
    root = Path(settings.data)
    if not root.exists():
        raise UserError(f"--data {root} does not exist")
    needed = "dev" if settings.eval_only else "train"
    if root.is_file():
        return {needed: [root]}
    root = subfolder(root, "custom") or root
    root = subfolder(root, "plain_text") or root
    found = list_splits(root, conll.FORMATS) or list_splits(root, conll.FORMATS, by_ending=True)
    if settings.eval_only:
        found.pop("train", None)
        if "dev" not in found and "test" in found:
            found["dev"] = found.pop("test")
    if settings.predict and "test" not in found:
        needed = "test"
    if needed not in found:
        raise UserError(f"--data {root} has no {needed} file, such as {needed}.csv: add one, or name a single file")
    return {split: found[split] for split in ("dev", "test", "train") if split in found}


def files_for(settings: Any, source: Checkpoint, first: Path) -> OwnFiles:
    """With --eval-only, the kind is the model's, and its columns are looked for before the usual ones."""
    if len(settings.text_column) > 2:
        raise UserError("--text-column takes one column, or two for pairs of texts")
    asked = [*settings.text_column, *filter(None, [settings.label_column])]
    if len(set(asked)) < len(asked) or "0" in asked:
        raise UserError("--text-column and --label-column name different columns, whose numbers start at 1")
    texts = [[name] for name in settings.text_column]
    label = [settings.label_column] if settings.label_column else []
    if not settings.eval_only:
        kind = settings.kind or kind_of_file(first, OwnFiles(texts, label, "class", settings.encoding))
    else:
        kind = kind_of_head(source.head)
        if settings.kind not in (None, kind):
            raise UserError(f"this model was fine-tuned for --kind {kind}: leave --kind out")
        trained_texts = source.settings.get("text_column") or ()
        trained_label = source.settings.get("label_column")
        if not any(name.isdecimal() for name in [*trained_texts, trained_label or ""]):
            texts = texts or [[name, *usual] for name, usual in zip(trained_texts, (FIRSTS, SECONDS), strict=False)]
            label = label or ([trained_label, *LABELS] if trained_label else [])
    if kind == "tags" and len(texts) > 1:
        raise UserError("--kind tags takes one --text-column")
    return OwnFiles(texts, label, kind, settings.encoding)


def kind_of_head(head: Head) -> str:
    if head.kind not in ("sequence", "token"):
        raise UserError("--eval-only needs a model fine-tuned for custom, and this one has no such head")
    if head.kind == "token":
        return "tags"
    if head.multi_label:
        return "labels"
    return "class" if len(head.labels or ()) > 1 else "score"


def kind_of_file(path: Path, files: OwnFiles) -> str:
    """class, unless the file's form leaves no doubt."""
    if tables.format_of(path) in conll.FORMATS:
        return "tags"
    if tables.format_of(path) in tables.FORMATS - {"csv", "tsv"}:
        columns = [(files.texts or [(*FIRSTS, *conll.WORD_NAMES)])[0], files.label or LABELS]
        records = read_records(path, columns[:1], files.encoding) if path.stat().st_size else []
        try:
            _, (text, label) = next(tables.picked(records, columns, 1), ("", (None, None)))
        except UserError:  # reading it will say so, with advice
            return "class"
        if isinstance(text, list):
            return "tags"
        if isinstance(label, list):
            return "labels"
    return "class"


def check_texts(splits: Splits, paths: Paths, files: OwnFiles, trained_on: int | None) -> None:
    counts = {}
    for split, examples in splits.items():
        if not examples:
            continue
        path = paths[split][0]
        if not any(example.text for example in examples):
            raise UserError(f"{path}: the column {files.used[path][1][0]!r} is empty in every row")
        if files.kind == "tags" and len(examples) > 20 and not any(NEXT_WORD in example.text for example in examples):
            raise UserError(f"{path} has one word a row: save it as CoNLL, with an empty line after each sentence")
        counts[path] = 1 + any(example.text2 is not None for example in examples)
        if trained_on not in (None, counts[path]):
            what = "pairs of texts, and {} has one" if trained_on == 2 else "single texts, and {} has pairs"
            raise UserError(f"the model was trained on {what.format(path)}: see --text-column")
    if len(set(counts.values())) > 1:
        raise UserError(f"{max(counts, key=counts.__getitem__)} has a second text column, and other files have none")


def check_no_header(splits: Splits, paths: Paths) -> None:
    """Numbered columns mean that the first row is an example."""
    first, *others = splits["train"]
    if isinstance(first.label, str) and all(first.label != other.label for other in others):
        if first.label.strip().casefold() in LABELS or first.text.casefold() in FIRSTS:
            raise UserError(f"{paths['train'][0]} has a header: give its columns by name")
        if len({str(other.label) for other in others}) < len(others) / 2:
            note(f"only the first row has the label {first.label[:40]!r}. If that is a header, give columns by name")


def describe_columns(files: OwnFiles) -> None:
    for path, (names, keys) in files.used.items():
        roles = zip(("text", "label", "second text"), keys, strict=True)
        used = ", ".join(f"{role} from {key[:60]!r}" for role, key in roles if key is not None)
        unused = [repr(name) for name in names if name not in keys]
        print(f"{path}: {used}{f'; left out: {listed(unused, 30)}' if unused else ''}")


def describe_labels(train: Sequence[Any], classes: Sequence[str]) -> None:
    values = [example.label for example in train]
    if not classes:
        return print(f"{len(values):,} scores, from {min(values):g} to {max(values):g}")
    counts = Counter(name for value in values for name in (value if isinstance(value, list) else [classes[value]]))
    print(f"{len(classes):,} classes: {listed([f'{name[:45]} ({n:,})' for name, n in counts.most_common()], 50)}")


# A dev set for a task that has none: a tenth of the training rows, the same for every seed and checkpoint.


def with_dev_set(splits: Splits, paths: Paths) -> Splits:
    train, dev = hold_out(splits["train"])
    if not dev:
        raise UserError(f"{paths['train'][0]} has too few different texts to hold some out: add rows, or a dev file")
    print(f"There is no dev file, so {len(dev):,} of the {len(train) + len(dev):,} training rows are held out")
    return {"dev": dev} | splits | {"train": train}


def hold_out(examples: Sequence[Example]) -> tuple[list[Example], list[Example]]:
    """Train and dev. Equal texts stay together, each stratum gives its share, and none is missing from train."""
    groups: dict[bytes, list[int]] = defaultdict(list)
    for number, example in enumerate(examples):
        groups[sameness(example)].append(number)
    stratum_of = strata([example.label for example in examples])
    order = random.Random(HELD_OUT_SEED).sample(list(groups.values()), len(groups))
    order.sort(key=lambda group: stratum_of[group[0]])

    held_out: set[int] = set()
    in_train: set[Any] = set()
    owed = 0.0
    for group in order:
        owed += HELD_OUT_SHARE * len(group)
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
