"""SQuAD's files: its own JSON or the Hub's rows in, and answers for the official evaluator out, with their scores."""

import json
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar

from support import tables
from support.cli import UserError, note
from support.files import read_json, write_json, write_text
from support.finetuning.examples import as_text, tidy
from support.finetuning.tasks import Job, Splits
from support.scripts import lacks_spaces
from support.seams.kind import Example
from support.text import parse_json, read_text

MAX_CONTEXT = 1_000_000  # characters


class SquadFiles:
    repo: ClassVar[str | None] = "rajpurkar/squad"
    has_test: ClassVar[bool] = False

    def read(self, paths: dict[str, list[Path]], classes: Sequence[str], encoding: str | None) -> Splits:
        splits = {split: read_questions(files, encoding, split == "train") for split, files in paths.items()}
        if lacks_spaces(" ".join(text for one in splits.get("dev", [])[:1000] for _, text in one.label or ())):
            note("these answers put no spaces between words, so their F1 is little more than exact match")
        return splits

    def joined(self, folder: Path, job: Job, split: str) -> Iterator[dict[str, Any]]:
        answers = read_json(folder / f"{split}.json")
        for id, question, context, _ in job.examples[split]:
            yield {"id": id, "question": question, "context": context, "prediction": answers[id]}

    def write(self, folder: Path, job: Job, split: str, predicted: Sequence[Any], probabilities: Sequence[Any]) -> None:
        ids = [example.id for example in job.examples[split]]
        write_json(folder / f"{split}.json", dict(zip(ids, predicted, strict=True)))
        metric = job.task.metrics[job.task.metric]
        lines = []
        for example, prediction in zip(job.examples[split], predicted, strict=True):
            if example.label is not None:
                lines.append(json.dumps({"id": example.id, "score": metric([prediction], [example.label])}) + "\n")
        write_text(folder / f"{split}.jsonl", "".join(lines))


def read_questions(files: Sequence[Path], encoding: str | None, for_training: bool) -> list[Example]:
    questions: dict[str, Example] = {}
    for path in files:
        moved: list[str] = []
        lost: list[str] = []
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
                if len(as_text(context, where)) > MAX_CONTEXT:
                    raise UserError(f"{where}: a context may hold {MAX_CONTEXT:,} characters; split this one")
                if answers and not all(is_at(context, *answer) for answer in answers):
                    found = [(at, text) for start, text in answers if (at := nearest(context, start, text)) is not None]
                    (moved if found else lost).append(id)
                    if for_training and not found:
                        continue
                    answers = found if for_training else answers
                questions[str(id)] = Example(str(id), tidy(as_text(question, where)), context, answers)
        except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
            raise UserError(f"{path} is not in SQuAD v1.1's format ({type(error).__name__}: {error})") from None
        if moved or lost:
            outcome = f"{len(moved):,} were found elsewhere in the context, and {len(lost):,} are left out"
            note(
                f"{path}: {len(moved + lost):,} question(s), such as {(moved + lost)[0]}, have an answer that is not "
                f"at its answer_start; {outcome if for_training else 'they are scored by its text'}"
            )
    return list(questions.values())


def nearest(context: str, start: int, text: str) -> int | None:
    """Where the answer stands, closest to where it was said to."""
    places = [match.start() for match in re.finditer(f"(?={re.escape(text)})", context)] if text.strip() else []
    return min(places, key=lambda place: abs(place - start), default=None)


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
