"""SQuAD's files: its own JSON or the Hub's rows in, and answers for the official evaluator out, with their scores."""

import json
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar

from support import tables
from support.cli import UserError, note
from support.files import write_json, write_text
from support.finetuning.examples import as_text, tidy
from support.finetuning.tasks import Job, Splits
from support.seams.kind import Example
from support.text import parse_json, read_text


class SquadFiles:
    repo: ClassVar[str | None] = "rajpurkar/squad"
    has_test: ClassVar[bool] = False

    def read(
        self, paths: dict[str, list[Path]], classes: Sequence[str] | None, encoding: str | None
    ) -> tuple[Splits, Sequence[str]]:
        return {split: read_questions(files, encoding, split == "train") for split, files in paths.items()}, ()

    def write(self, folder: Path, job: Job, split: str, predictions: Sequence[Any]) -> None:
        ids = [example.id for example in job.examples[split]]
        write_json(folder / f"{split}.json", dict(zip(ids, predictions, strict=True)))
        metric = job.task.metrics[job.task.metric]
        lines = []
        for example, prediction in zip(job.examples[split], predictions, strict=True):
            if example.label is not None:
                lines.append(json.dumps({"id": example.id, "score": metric([prediction], [example.label])}) + "\n")
        write_text(folder / f"{split}.jsonl", "".join(lines))


def read_questions(files: Sequence[Path], encoding: str | None, for_training: bool) -> list[Example]:
    questions: dict[str, Example] = {}
    for path in files:
        try:
            for id, question, context, answers in squad_rows(path, encoding):
                where = f"{path}, question {id}"
                if answers is not None and not answers:
                    raise UserError(f"{where} has no answer, as in SQuAD 2.0; only SQuAD v1.1 is supported")
                if str(id) in questions:
                    raise UserError(f"{where}: another question has the same id")
                if answers and not all(is_at(as_text(context, where), *answer) for answer in answers):
                    # Accents may have been decomposed since the offsets were counted.
                    context = unicodedata.normalize("NFC", context)
                    answers = [(start, unicodedata.normalize("NFC", text)) for start, text in answers]
                questions[str(id)] = Example(str(id), tidy(as_text(question, where)), as_text(context, where), answers)
                for start, text in answers or ():
                    if not is_at(context, start, text):
                        fault = f"{where}: the answer {text[:40]!r} is not at answer_start {start}"
                        if for_training:
                            raise UserError(fault)
                        note(f"{fault}; it is scored by its text")
        except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
            raise UserError(f"{path} is not in SQuAD v1.1's format ({type(error).__name__}: {error})") from None
    return list(questions.values())


def is_at(context: str, start: int, text: str) -> bool:
    return start >= 0 and bool(text.strip()) and context.startswith(text, start)


def squad_rows(path: Path, encoding: str | None) -> Iterator[tuple[Any, Any, Any, Any]]:
    text = read_text(path, encoding) if tables.format_of(path) == "json" else ""
    if not re.search(r'"paragraphs"\s*:', text):  # the Hub's layout: a row a question
        rows = tables.read_table(path, [["id"], ["question"], ["context"], ["answers"]], 3, encoding)
        for _, (id, question, context, answers) in rows:
            yield id, question, context, answers and list(zip(answers["answer_start"], answers["text"], strict=True))
        return
    document = parse_json(text, path)
    if str(document.get("version")).lstrip("v").startswith("2"):
        raise UserError(f"{path} is SQuAD 2.0; only SQuAD v1.1 is supported")
    for paragraph in (paragraph for article in document["data"] for paragraph in article["paragraphs"]):
        for item in paragraph["qas"]:
            answers = item.get("answers")
            answers = answers and [(int(answer["answer_start"]), answer["text"]) for answer in answers]
            yield item["id"], item["question"], paragraph["context"], answers
