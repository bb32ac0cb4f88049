"""Predictions for a person: the input's own rows, each with its predicted label and that label's probability."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from support.cli import UserError
from support.files import make_folder, write_text
from support.finetuning.tasks import Job
from support.separated import distinct

SEPARATORS = {".csv": ",", ".tsv": "\t"}
JSON_LINES = (".jsonl", ".ndjson", ".json")


def write_lines(path: Path, job: Job, split: str, predictions: Sequence[Any], probabilities: Sequence[Any]) -> None:
    """A seed's own record, with each example's place among the rows of its file."""

    def named(label: Any) -> Any:
        return job.classes[label] if job.classes and isinstance(label, int) else label

    lines = []
    for example, prediction, probability in zip(job.examples[split], predictions, probabilities, strict=True):
        line = {"index": int(example.id), "prediction": named(prediction), "label": named(example.label)}
        if probability is not None:
            line["probability"] = np.round(probability, 6).tolist()
        lines.append(json.dumps(line, ensure_ascii=False) + "\n")
    write_text(path, "".join(lines))


def joined(records: Iterable[dict[str, Any]], path: Path, only_predicted: bool) -> Iterator[dict[str, Any]]:
    """The input's `records` with what `write_lines` stored at `path`."""
    lines = {line["index"]: line for line in map(json.loads, path.read_bytes().splitlines())}
    added = ["prediction", "probability"] if any("probability" in line for line in lines.values()) else ["prediction"]
    for index, record in enumerate(records):
        if index in lines or not only_predicted:
            values = [lines.get(index, {}).get(name) for name in added]
            yield dict(zip(distinct([*record, *added]), [*record.values(), *values], strict=True))


def check_path(path: Path, jobs: Sequence[Job]) -> None:
    if len(jobs) > 1:
        raise UserError("--predictions names one file, so it goes with one --task")
    if path.suffix.lower() not in (*SEPARATORS, *JSON_LINES) or path.is_dir():
        raise UserError(f"--predictions {path} must be a file that ends in .csv, .tsv or .jsonl")
    if path.exists() and any(path.samefile(one) for files in jobs[0].paths.values() for one in files):
        raise UserError(f"--predictions {path} is one of the task's own files: choose another name")
    make_folder(path.parent)


def write(path: Path, rows: Sequence[dict[str, Any]]) -> None:
    if path.suffix.lower() in JSON_LINES:
        return write_text(path, "".join(json.dumps(row, ensure_ascii=False, default=str) + "\n" for row in rows))
    names = list(dict.fromkeys([*max(rows, key=len), *(name for row in rows for name in row)]))
    table = io.StringIO()
    writer = csv.writer(table, delimiter=SEPARATORS[path.suffix.lower()])
    writer.writerow(map(inert, names))
    writer.writerows([inert(as_cell(row.get(name), name)) for name in names] for row in rows)
    text = table.getvalue()
    write_text(path, text if text.isascii() else f"\ufeff{text}")  # without that mark, Excel garbles it


def as_cell(value: Any, column: str) -> str:
    if isinstance(value, list) and column.startswith(("prediction", "probability")):
        return "|".join(as_cell(item, column) for item in value)
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return "" if value is None else str(value)


def inert(cell: str) -> str:
    """With an apostrophe before what a spreadsheet would run as a formula. A negative number is none."""
    is_formula = cell.lstrip().startswith(("=", "+", "-", "@")) or cell.startswith(("\t", "\r"))
    return f"'{cell}" if is_formula and not re.fullmatch(r"[-+][\d.,]+([Ee][-+]?\d+)?", cell) else cell
