"""Using a fine-tuned model: --save-best keeps it, --eval-only scores it, --predict and --predictions write its answers.

--predict writes the GLUE leaderboard's files. --predictions is for a person: the input's own rows, each with its
predicted label and that label's probability.
"""

import dataclasses
import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from torch import Tensor

from extras.huggingface import exporting
from extras.tables import as_csv, distinct, read_records
from support import checkpoint
from support.benchmarks import SPLIT, GlueTable, SquadFiles, label_key
from support.checkpoint import Checkpoint, Head
from support.cli import UserError, note
from support.files import check_ours, code_hash, make_folder, read_json, write_text
from support.jobs import RESUME_FILE, DownstreamTask, Job, Outcome
from support.tables import unpacked_name

SEPARATORS = {".csv": ",", ".tsv": "\t"}
JSON_LINES = (".jsonl", ".ndjson", ".json")
# How the first line of a file of predictions ends: as a table's header, or as a JSON object.
WITH_PROBABILITY = r'\A(?=.*prediction).*([,\t]probability(_\d+)?|"probability(_\d+)?": [^"]*\})\n'
WITHOUT_PROBABILITY = r'\A.*([,\t]prediction(_\d+)?|"prediction(_\d+)?": ("(\\.|[^"\\])*"|[^"]*)\})\n'
SUBMITTED_BY_NAME = ("mnli", "qnli", "rte")  # the leaderboard takes the other tasks' classes by number
MNLI_ENDINGS = {"test": "-m", "test_mismatched": "-mm"}


def check(jobs: Sequence[Job]) -> None:
    """Before any training."""
    if jobs[0].settings.predictions:
        check_path(Path(jobs[0].settings.predictions), jobs)
    if jobs[0].settings.save_best:
        reasons = {exporting.why_not(job.source, job.task.kind.head, job.settings.pooling) for job in jobs}
        for reason in sorted(filter(None, reasons)):
            note(f"best.pt will work here, but cannot be exported whole, as {reason}")


def check_path(path: Path, jobs: Sequence[Job]) -> None:
    """It may replace only earlier predictions, which end with our columns, and those only if they are no input."""
    if len(jobs) > 1:
        raise UserError("--predictions names one file, so it goes with one --task")
    if path.suffix.lower() not in (*SEPARATORS, *JSON_LINES) or path.is_dir():
        raise UserError(f"--predictions {path} must be a file that ends in .csv, .tsv or .jsonl")
    (job,) = jobs
    inputs = [one for paths in job.paths.values() for one in paths]
    if job.settings.data and Path(job.settings.data).is_dir():  # also the splits that this command does not read
        inputs += [one for one in inputs[0].parent.iterdir() if SPLIT.fullmatch(unpacked_name(one).stem)]
    if path.exists() and any(one.exists() and path.samefile(one) for one in inputs):
        raise UserError(f"--predictions {path} is one of the task's own files: choose another name")
    mark = WITH_PROBABILITY if job.task.classes else f"{WITH_PROBABILITY}|{WITHOUT_PROBABILITY}"
    check_ours(path, mark, "--predictions")
    make_folder(path.parent)


def lacks_a_file(folder: Path, job: Job) -> bool:
    """Of those that the flags ask of a seed."""
    lacks_model = job.settings.save_best and not (folder / "best.pt").exists()
    return lacks_model or bool(job.settings.predictions and not (folder / f"{predicted_split(job)}.jsonl").exists())


def take_weights(folder: Path, job: Job) -> bool:
    """Let the job's seed go on from the best.pt in `folder`, as if it had just been trained, if that is the same."""
    result = read_json(folder / "result.json")
    if hasattr(job.task.kind, "stored") or result.get("code") != code_hash("fine-tuning"):
        return False
    trained = {"history": result["history"], "best_weights": checkpoint.read(folder / "best.pt").weights}
    checkpoint.write_tensors(job.folder / RESUME_FILE, trained)
    return True


def predicted_split(job: Job) -> str:
    return "test" if "test" in job.examples else "dev"


def write_seed(folder: Path, job: Job, seed: int, outcome: Outcome) -> None:
    for split, found in outcome.splits.items():
        if split.startswith("test") and isinstance(job.task.files, GlueTable):
            write_submission(folder, job.task, split, found.predictions)
    if job.settings.save_best:
        checkpoint.write(folder / "best.pt", best_model(job, outcome.network))
        print(f"{job.task.name}, seed {seed}: saved {folder / 'best.pt'}")


def write_submission(folder: Path, task: DownstreamTask, split: str, predicted: Sequence[Any]) -> None:
    name = task.title + MNLI_ENDINGS[split] if task.name == "mnli" else task.title
    if not task.classes:
        predicted = [f"{min(5, max(0, score)):.3f}" for score in predicted]
    elif task.name in SUBMITTED_BY_NAME:
        predicted = [task.classes[number] for number in predicted]
    lines = [f"{index}\t{prediction}\n" for index, prediction in enumerate(predicted)]
    write_text(folder / f"{name}.tsv", "index\tprediction\n" + "".join(lines))


# Saving a model, and scoring a saved one.


def best_model(job: Job, network: Any) -> Checkpoint:
    """A kind of task may be `multi_label`, and may have its weights `stored` in another form than it trains them."""
    kind = job.task.kind
    settings = job.settings
    labels = list(job.task.classes or ["score"])
    texts = 1 + any(example.text2 is not None for example in job.examples["dev"])
    multi_label = getattr(kind, "multi_label", None)
    head = Head(kind.head, job.task.name, labels, settings.pooling, settings.max_length, multi_label, texts)
    best = Checkpoint.of(network, job.source.tokenizer, head, settings, job.source.rehearsal)
    return dataclasses.replace(best, weights=kind.stored(best.weights)) if hasattr(kind, "stored") else best


def fitted_weights(source: Checkpoint, task: DownstreamTask, aloud: bool = False) -> dict[str, Tensor]:
    """A fine-tuned model's weights, with its outputs put in the order of the task's classes."""
    classes = task.classes
    if source.head.kind != task.kind.head or bool(source.head.multi_label) != hasattr(task.kind, "multi_label"):
        raise UserError(f"--eval-only needs a model fine-tuned for {task.name}, and this one has no such head")
    labels = source.head.labels or ["score"]
    if labels == list(classes):
        return source.weights
    theirs = [label_key(name) for name in labels]
    ours = [label_key(name) for name in classes]
    if sorted(theirs) == sorted(ours):
        order = [theirs.index(name) for name in ours]
        return source.weights | {name: source.weights[name][order] for name in ("output.weight", "output.bias")}
    is_unnamed = all(name in (f"label_{number}", str(number)) for number, name in enumerate(theirs))
    if len(theirs) != (len(ours) or 1) or (ours and not is_unnamed):
        wanted = ", ".join(classes) or "a score"
        raise UserError(f"the model predicts {', '.join(labels)}, but {task.name} has {wanted}")
    if ours and aloud:
        note(f"the model does not name its classes, so they are taken to be {', '.join(classes)}, in that order")
    return source.weights


# --predictions


def write_best_predictions(job: Job, job_folder: Path) -> None:
    """Those of the seed with the best dev score."""
    seed = max(job.settings.seeds, key=lambda one: read_json(job_folder / f"seed{one}/result.json")["best"] or 0)
    path = Path(job.settings.predictions or job_folder / "predictions.csv")
    rows = list(predicted_rows(job_folder / f"seed{seed}", job, predicted_split(job)))
    if job.settings.predictions:
        check_path(path, [job])  # again, since a file may have been put there meanwhile
    write_table(path, rows)
    files = job.paths.get(predicted_split(job))
    whose = f", by seed {seed}" if len(job.settings.seeds) > 1 else ""
    print(f"Predictions for {files[0] if files else 'the held-out rows'}{whose}: {path}")


def predicted_rows(folder: Path, job: Job, split: str) -> Iterator[dict[str, Any]]:
    """The input's rows, with the predictions that a seed's folder holds."""
    files = job.task.files
    if isinstance(files, SquadFiles):
        answers = read_json(folder / f"{split}.json")
        for id, question, context, _ in job.examples[split]:
            yield {"id": id, "question": question, "context": context, "prediction": answers[id]}
    elif isinstance(files, GlueTable):
        options = (files.texts, job.settings.encoding, files.header, files.quoted)
        records = (fields for path in job.paths[split] for _, fields in read_records(path, *options) if fields)
        yield from joined(records, folder / f"{split}.jsonl", only_predicted=False)
    else:
        yield from files.predicted_rows(folder, job, split)


def joined(records: Iterable[dict[str, Any]], path: Path, only_predicted: bool) -> Iterator[dict[str, Any]]:
    """The input's `records` with what GlueTable.write stored at `path`."""
    lines = {line["index"]: line for line in map(json.loads, path.read_bytes().splitlines())}
    added = ["prediction", "probability"] if any("probability" in line for line in lines.values()) else ["prediction"]
    for index, record in enumerate(records):
        if index in lines or not only_predicted:
            values = [lines.get(index, {}).get(name) for name in added]
            yield dict(zip(distinct([*record, *added]), [*record.values(), *values], strict=True))


def write_table(path: Path, rows: Sequence[dict[str, Any]]) -> None:
    if path.suffix.lower() in JSON_LINES:
        return write_text(path, "".join(json.dumps(row, ensure_ascii=False, default=str) + "\n" for row in rows))
    widest = max(map(list, rows), key=len)
    names = list(dict.fromkeys([*widest, *(name for row in rows for name in row)]))
    ours = [name for name in widest[-2:] if name.startswith(("prediction", "probability"))]
    names.sort(key=lambda name: name in ours)
    cells = ([as_cell(row.get(name), name) for name in names] for row in rows)
    text = as_csv(chain([names], cells), delimiter=SEPARATORS[path.suffix.lower()])
    write_text(path, text if text.isascii() else f"\ufeff{text}")  # without that mark, Excel garbles it


def as_cell(value: Any, column: str) -> str:
    if isinstance(value, list) and column.startswith(("prediction", "probability")):
        return "|".join(as_cell(item, column) for item in value)
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return "" if value is None else str(value)
