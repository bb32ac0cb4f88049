"""--task custom. reading.py turns a user's files into rows; this step decides what they mean, and says so."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path

from extras.finetuning.jobs import Job
from extras.finetuning.kinds import NEXT_WORD, fitted_kind
from extras.finetuning.settings import Settings
from extras.huggingface.other_tokenizers import adding_spaces, needs_spaces
from extras.readers.own_task import columns, labels
from extras.readers.own_task.examples import examples_of
from extras.readers.own_task.reading import Table, by_sentence, splits_like
from extras.readers.own_task.splits import HELD_OUT_SEED, HELD_OUT_SHARE, find_files, hold_out
from extras.readers.splits import Paths, joining_advice, leave_out_unlabelled, to_evaluate
from extras.readers.tables import MissingColumn, distinct
from finetune import Examples, Task
from support.checkpoint import Checkpoint
from support.cli import Flags, UserError, listed
from support.examples import Splits
from support.files import Record, write_json
from support.tokenizer import Tokenizer

TITLE = "Custom"
COLUMN_ADVICE = (
    "Name them with --text-column and --label-column, which takes several if each label has a 0/1 column. "
    "If the file has no header, number them from 1"
)


def read_job(settings: Settings, flags: Flags, ckpt: Checkpoint) -> Job:
    """The task's kind, metrics and classes are known only once its files are read."""
    files = OwnFiles(columns.Schema.of(settings, ckpt), settings)
    paths = find_files(settings, files.main)
    try:
        splits = files.read(paths)
    except MissingColumn as error:
        raise UserError(f"{error}. {COLUMN_ADVICE}. {joining_advice()}") from None
    trained_on = splits.pop("train", []) if settings.eval_only else []
    files_of = {split: paths.get(split, paths[files.main]) for split in splits}
    check_pairs(splits, files_of, ckpt.head.texts if settings.eval_only else None)

    name = str(files.schema.kind)
    fixed = tuple(ckpt.head.labels or ()) if settings.eval_only else files.label_columns
    classes = labels.READERS[name](splits, fixed, settings)
    for split, examples in splits.items():
        for number, place in enumerate(files.places[split]):
            examples[number] = examples[number]._replace(id=str(place))
    left_out = {"with no label": leave_out_unlabelled(splits, files_of)}
    kind, metrics = fitted_kind(name, classes, splits.get("train", []))
    if "train" in splits:
        print(f"--kind {name}, scored by {metrics[0]}, with {described(splits['train'], classes)}")
    if settings.folds and (splits.keys() != {"train"} or settings.save_best):
        raise UserError("--folds takes rows with no dev or test set, and trains no single model to keep or score")
    if settings.folds:
        splits = {"dev": splits["train"]} | splits
    elif "dev" not in splits:
        splits = with_dev_set(splits, paths)

    task = Task("custom", TITLE, metrics, classes=classes)
    job = Job(
        task, kind, replace(settings, kind=name), flags, ckpt, splits, {}, paths, files, left_out, trained_on=trained_on
    )
    if name != "tags" or settings.eval_only or not needs_spaces(tokenizer := Tokenizer(ckpt.tokenizer)):
        return job
    # A tagger is called on split words. It keeps a tokenizer that spaces them as they were in its training.
    ckpt = replace(ckpt, tokenizer=adding_spaces(tokenizer).definition())
    return replace(job, ckpt=ckpt, variant={"spacing of words": "each after a space"})


@dataclass
class OwnFiles:
    """From a task's files to its examples, and from their predictions back to the files' rows."""

    schema: columns.Schema
    settings: Settings
    tables: dict[str, list[Table]] = field(default_factory=dict)  # of each split that has files of its own
    places: dict[str, list[int]] = field(default_factory=dict)  # of each example among the rows, the empty ones too
    stamps: dict[Path, int] = field(default_factory=dict)  # when each file was last changed

    @property
    def main(self) -> str:
        """The split whose file tells the kind, and may hold the other splits too."""
        return "dev" if self.settings.eval_only else "train"

    @property
    def label_columns(self) -> list[str] | None:
        return [names[0] for names in self.schema.labels] if self.schema.labels[1:] else None

    def read(self, paths: Paths) -> Splits:
        """With each label as it is written, and each example's file and line as its id."""
        splits: Splits = {}
        for split in sorted(paths, key=lambda split: split != self.main):
            needs_labels = not self.settings.eval_only and split != "test"
            numbers = count()
            for path in paths[split]:
                table = self.open(path, needs_labels)
                self.tables.setdefault(split, []).append(table)
                roles = columns.roles_in(table, self.schema, needs_labels, is_main=split == self.main)
                for place, said, example in examples_of(table, roles, self.schema, self.settings, numbers):
                    if said in paths and said != split:
                        raise UserError(f"{example.id} is marked {said}, though {paths[said][0]} is there: drop one")
                    splits.setdefault(said or split, []).append(example)
                    self.places.setdefault(said or split, []).append(place)
        if self.settings.eval_only:
            splits = to_evaluate(splits) | {"train": splits.get("train", [])}
            self.places = to_evaluate(self.places)
        for split in paths.keys() - splits.keys():
            raise UserError(f"{paths[split][0]} has no {split} rows")
        return dict(sorted(splits.items()))

    def open(self, path: Path, needs_labels: bool) -> Table:
        self.stamps |= {file: file.stat().st_mtime_ns for file in [path, *path.glob("*/**/*")] if file.is_file()}
        table = self.schema.open(path, needs_labels, self.settings.encoding)
        if not self.tables:  # the main file decides for all
            self.schema = replace(self.schema, kind=self.schema.kind or columns.kind_of(table, self.schema))
            self.schema = replace(self.schema, group=self.schema.group or columns.group_column(table, self.schema))
        elif splits_like(table, self.tables[self.main][0], self.settings.encoding):
            table = self.schema.open(path, True, self.settings.encoding)
        return by_sentence(table, self.schema.group) if self.schema.group else table

    def write_held_out(self, job: Job, job_folder: Path) -> None:
        """Which rows of the training file stood in for a dev set, if any did."""
        if "dev" not in self.places and not job.settings.folds:
            how = {"files": list(map(str, job.paths["train"])), "seed": HELD_OUT_SEED, "share": HELD_OUT_SHARE}
            rows = [int(example.id) for example in job.examples["dev"]]
            write_json(job_folder / "split.json", how | {"dev_rows": rows})

    def predicted_rows(self, folder: Path, split: str, examples: Examples) -> Iterator[Record]:
        for path, stamp in self.stamps.items():
            if path.stat().st_mtime_ns != stamp:
                raise UserError(f"{path} has changed since it was read: repeat the command for its predictions")
        tables = self.tables.get(split) or self.tables[self.main]
        records: Iterable[Record] = (fields for table in tables for _, fields in table.records())
        if self.schema.kind == "tags" and not tables[0].is_by_word:
            records = with_words(records, examples)
        rows = with_predictions(records, folder / f"{split}.jsonl", only_predicted=split not in self.tables)
        return by_word(rows) if tables[0].is_by_word else rows


def with_predictions(records: Iterable[Record], path: Path, only_predicted: bool) -> Iterator[Record]:
    """The input's `records` with what benchmarks.write_labels stored at `path`."""
    lines = {line["index"]: line for line in map(json.loads, path.read_bytes().splitlines())}
    added = ["prediction", "probability"] if any("probability" in line for line in lines.values()) else ["prediction"]
    for index, record in enumerate(records):
        if index in lines or not only_predicted:
            values = [lines.get(index, {}).get(name) for name in added]
            yield dict(zip(distinct([*record, *added]), [*record.values(), *values], strict=True))


def with_words(records: Iterable[Record], examples: Examples) -> Iterator[Record]:
    """Each row gets the words that were tagged, unless it lists them already."""
    words_at = {int(example.id): example.text.split(NEXT_WORD) for example in examples}
    for place, record in enumerate(records):
        words = words_at.get(place)
        is_listed = words is None or words in map(labels.as_list, record.values())
        yield record if is_listed else record | {distinct([*record, "words"])[-1]: words}


def by_word(sentences: Iterator[Record]) -> Iterator[Record]:
    for number, sentence in enumerate(sentences, 1):
        for place in range(len(next(iter(sentence.values())))):
            yield {"sentence": number} | {name: values and values[place] for name, values in sentence.items()}


def check_pairs(splits: Splits, paths: Paths, trained_on: int | None) -> None:
    counts = {paths[split][0]: 1 + any(one.text2 is not None for one in splits[split]) for split in splits}
    for path, texts in counts.items():
        if trained_on not in (None, texts):
            what = "pairs of texts, and {} has one" if trained_on == 2 else "single texts, and {} has pairs"
            raise UserError(f"the model was trained on {what.format(path)}: see --text-column")
    if len(set(counts.values())) > 1:
        raise UserError(f"{max(counts, key=counts.__getitem__)} has a second text column, and other files have none")


def described(train: Examples, classes: Sequence[str]) -> str:
    values = [example.label for example in train]
    if not classes:
        return f"{len(values):,} scores, from {min(values):g} to {max(values):g}"
    counts = Counter(name for value in values for name in (value if isinstance(value, list) else [classes[value]]))
    return f"{len(classes):,} classes: {listed([f'{name[:45]} ({n:,})' for name, n in counts.most_common()], 50)}"


def with_dev_set(splits: Splits, paths: Paths) -> Splits:
    train, dev = hold_out(splits["train"])
    if not dev:
        raise UserError(f"{paths['train'][0]} has too few different texts to hold some out: add rows, or a dev file")
    print(f"There is no dev file, so {len(dev):,} of the {len(train) + len(dev):,} training rows are held out")
    return {"dev": dev} | splits | {"train": train}
