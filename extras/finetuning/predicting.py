"""Using a fine-tuned model: --save-best keeps it, --eval-only scores it, --predict and --predictions write its answers.

--predict writes the GLUE leaderboard's files. --predictions is for a person: the input's own rows, each with its
predicted label and that label's probability.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from itertools import chain
from pathlib import Path
from typing import Any

from extras.finetuning.jobs import Job
from extras.finetuning.kinds import AnyRange, Labels, head_of
from extras.finetuning.spreadsheets import as_csv
from extras.huggingface import exporting
from extras.readers.benchmarks import GlueFiles
from extras.readers.own_task import OwnFiles, with_predictions
from extras.readers.spelling import label_key
from extras.readers.splits import claim_of
from finetune import Spans, Task
from model import Network
from support import identity
from support.checkpoint import Checkpoint, Head, Weights
from support.cli import UserError, note
from support.files import Record, check_ours, make_folder, read_json, write_text
from support.results import best_of

SEPARATORS = {".csv": ",", ".tsv": "\t"}
JSON_LINES = (".jsonl", ".ndjson", ".json")
# How the first line of a file of predictions ends: as a table's header, or as a JSON object.
WITH_PROBABILITY = r'\A(?=.*prediction).*([,\t]probability(_\d+)?|"probability(_\d+)?": [^"]*\})\n'
WITHOUT_PROBABILITY = r'\A.*([,\t]prediction(_\d+)?|"prediction(_\d+)?": ("(\\.|[^"\\])*"|[^"]*)\})\n'
SUBMITTED_BY_NAME = ("mnli", "qnli", "rte")  # the leaderboard takes the other tasks' classes by number
MNLI_ENDINGS = {"test": "-m", "test_mismatched": "-mm"}


def check(jobs: Sequence[Job]) -> None:
    """Before any work."""
    for job in jobs:
        if job.settings.eval_only:
            fitted_weights(job, aloud=True)
    if jobs[0].settings.predictions:
        check_path(Path(jobs[0].settings.predictions), jobs)
    if jobs[0].settings.save_best:
        reasons = {exporting.why_not(job.ckpt, head_of(job.kind), job.settings.pooling) for job in jobs}
        for reason in sorted(filter(None, reasons)):
            note(f"best.pt will work here, and with tools.export --onnx, but not in transformers, as {reason}")


def check_path(path: Path, jobs: Sequence[Job]) -> None:
    """It may replace only earlier predictions, which end with our columns, and those only if they are no input."""
    if len(jobs) > 1:
        raise UserError("--predictions names one file, so it goes with one --task")
    if path.suffix.lower() not in (*SEPARATORS, *JSON_LINES) or path.is_dir():
        raise UserError(f"--predictions {path} must be a file that ends in .csv, .tsv or .jsonl")
    (job,) = jobs
    inputs = [one for paths in job.paths.values() for one in paths]
    if job.settings.data and Path(job.settings.data).is_dir():  # also the splits that this command does not read
        inputs += [one for one in inputs[0].parent.iterdir() if (claim := claim_of(one)) and not claim.looseness]
    if path.exists() and any(one.exists() and path.samefile(one) for one in inputs):
        raise UserError(f"--predictions {path} is one of the task's own files: choose another name")
    mark = WITH_PROBABILITY if job.task.classes else f"{WITH_PROBABILITY}|{WITHOUT_PROBABILITY}"
    check_ours(path, mark, "--predictions")
    make_folder(path.parent)


def predicted_split(job: Job) -> str:
    return "test" if "test" in job.examples else "dev"


def write_submission(folder: Path, task: Task, split: str, predicted: Sequence[Any]) -> None:
    name = task.title + MNLI_ENDINGS[split] if task.name == "mnli" else task.title
    if not task.classes:
        predicted = [f"{min(5, max(0, score)):.3f}" for score in predicted]
    elif task.name in SUBMITTED_BY_NAME:
        predicted = [task.classes[number] for number in predicted]
    lines = [f"{index}\t{prediction}\n" for index, prediction in enumerate(predicted)]
    write_text(folder / f"{name}.tsv", "index\tprediction\n" + "".join(lines))


# Saving a model, and scoring a saved one.


def best_model(job: Job, network: Network) -> Checkpoint:
    kind = job.kind
    settings = job.settings
    weights = {name: weight.cpu() for name, weight in network.state_dict().items()}
    labels = list(job.task.classes or ["score"])
    texts = 1 + any(example.text2 is not None for example in job.examples["dev"])
    multi_label = isinstance(kind, Labels) or None
    head = Head(head_of(kind), job.task.name, labels, settings.pooling, settings.max_length, multi_label, texts)
    inherited = job.ckpt.defaults
    longest = max((len(feature.ids) for feature in job.features.get("train", [])), default=0)
    best = Checkpoint(
        weights=kind.stored(weights) if isinstance(kind, AnyRange) else weights,
        arch=job.ckpt.arch,
        config=network.encoder.config,
        tokenizer=job.ckpt.tokenizer,
        head=head._replace(max_answer=kind.max_answer) if isinstance(kind, Spans) else head,
        defaults=inherited._replace(length=max(inherited.length, longest), pooling=settings.pooling),
        settings=asdict(settings),
        code=identity.code_of("fine-tuning"),
        rehearsal=job.ckpt.rehearsal,
    )
    return best.with_outputs_of(network)


def fitted_weights(job: Job, aloud: bool = False) -> Weights:
    """A fine-tuned model's weights, with its outputs put in the order of the task's classes."""
    task, ckpt = job.task, job.ckpt
    classes = task.classes
    if ckpt.head.kind != head_of(job.kind) or bool(ckpt.head.multi_label) != isinstance(job.kind, Labels):
        raise UserError(f"--eval-only needs a model fine-tuned for {task.name}, and this one has no such head")
    labels = ckpt.head.labels or ["score"]
    if labels == list(classes):
        return ckpt.weights
    theirs = [label_key(name) for name in labels]
    ours = [label_key(name) for name in classes]
    if sorted(theirs) == sorted(ours):
        order = [theirs.index(name) for name in ours]
        return ckpt.weights | {name: ckpt.weights[name][order] for name in ("output.weight", "output.bias")}
    is_unnamed = all(name in (f"label_{number}", str(number)) for number, name in enumerate(theirs))
    if len(theirs) != (len(ours) or 1) or (ours and not is_unnamed):
        wanted = ", ".join(classes) or "a score"
        raise UserError(f"the model predicts {', '.join(labels)}, but {task.name} has {wanted}")
    if ours and aloud:
        note(f"the model does not name its classes, so they are taken to be {', '.join(classes)}, in that order")
    return ckpt.weights


# --predictions


def finish(job: Job, job_folder: Path) -> None:
    """Once all its seeds have their results: the predictions of the seed with the best dev score."""
    if isinstance(job.files, OwnFiles):
        job.files.write_held_out(job, job_folder)
    seed = max(job.settings.seeds, key=lambda one: best_of(job_folder / f"seed{one}") or 0)
    path = Path(job.settings.predictions or job_folder / "predictions.csv")
    rows = list(predicted_rows(job_folder / f"seed{seed}", job, predicted_split(job)))
    if job.settings.predictions:
        check_path(path, [job])  # again, since a file may have been put there meanwhile
    write_table(path, rows)
    files = job.paths.get(predicted_split(job))
    whose = f", by seed {seed}" if len(job.settings.seeds) > 1 else ""
    print(f"Predictions for {files[0] if files else 'the held-out rows'}{whose}: {path}")


def predicted_rows(folder: Path, job: Job, split: str) -> Iterator[Record]:
    """The input's rows, with the predictions that a seed's folder holds."""
    files = job.files
    if isinstance(files, OwnFiles):
        yield from files.predicted_rows(folder, split, job.examples[split])
    elif isinstance(files, GlueFiles):
        records = (
            fields for path in job.paths[split] for _, fields in files.rows(path, job.settings.encoding) if fields
        )
        yield from with_predictions(records, folder / f"{split}.jsonl", only_predicted=False)
    else:
        answers = read_json(folder / f"{split}.json")
        for id, question, context, _ in job.examples[split]:
            yield {"id": id, "question": question, "context": context, "prediction": answers[id]}


def write_table(path: Path, rows: Sequence[Record]) -> None:
    if path.suffix.lower() in JSON_LINES:
        return write_text(path, "".join(json.dumps(row, ensure_ascii=False, default=str) + "\n" for row in rows))
    widest = max(map(list, rows), key=len)
    names = list(dict.fromkeys([*widest, *(name for row in rows for name in row)]))
    ours = [name for name in widest[-2:] if name.startswith(("prediction", "probability"))]
    names.sort(key=lambda name: name in ours)
    cells = ([as_cell(row.get(name), name) for name in names] for row in rows)
    text = as_csv(chain([names], cells), delimiter=SEPARATORS[path.suffix.lower()])
    write_text(path, text if text.isascii() else f"\ufeff{text}")  # without that mark, Excel garbles it


def as_cell(value: object, column: str) -> str:
    if isinstance(value, list) and column.startswith(("prediction", "probability")):
        return "|".join(as_cell(item, column) for item in value)
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return "" if value is None else str(value)
