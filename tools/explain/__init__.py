"""Show what each objective does to a sentence, as in the paper's Figure 1: python -m tools.explain "any sentence" """

import json
import os
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

import data
import train
from extras.systems import SYSTEMS
from extras.systems.bart import CORRUPTIONS
from objectives import IGNORE, OBJECTIVES, Vocabulary
from support import cli
from support.cli import UserError, option
from support.corpus import sources, tokenizer_files
from support.corpus import tokenizer as tokenizers
from support.corpus.stop_words import read_stop_words
from support.seams.task import Task
from support.text import SURROGATE
from support.weights import pretrained
from support.weights.checkpoint import Checkpoint
from tools.explain import views

__all__ = ["main"]

OTHER_DOCUMENT = "Rain fell on the hills all night. By morning the river was high."  # for mlm_nsp


@dataclass(frozen=True)
class Settings:
    sentence: str = option(cli.REQUIRED, "any text, in quotes", positional=True)
    objective: str | None = option(None, "(default: the checkpoint's, or the paper's)", [*OBJECTIVES, *SYSTEMS])
    ckpt: str | None = option(None, "also show what this pretrained model predicts", cli.path)
    tokenizer: str | None = option(None, f"without --ckpt (default: {tokenizer_files.ROBERTA})")
    rate: float | None = option(None, "of each corruption (default: the checkpoint's, or the paper's)", cli.fraction)
    corruptions: tuple[str, ...] = option((), "for bart (default: the checkpoint's)", CORRUPTIONS, nargs="+")
    seed: int = option(1, "of the corruption", cli.at_least(0))


def default_tokenizer() -> tokenizers.Tokenizer:
    try:
        return tokenizer_files.load(tokenizer_files.ROBERTA)
    except UserError:
        cli.note("RoBERTa's tokenizer is out of reach, so this uses one trained on the built-in sample")
        return tokenizers.train(filter(None, sources.sample()), 8192)


def rows_of(sentence: str, tokenizer: tokenizers.Tokenizer, folder: Path) -> data.Rows:
    """The sentence, prepared as any corpus is, as row 0; and another document as row 1."""
    if SURROGATE.search(sentence):
        raise UserError("the sentence is not valid in this terminal's encoding")
    if not tokenizer.encode([sentence.strip()])[0]:
        raise UserError("the sentence is empty")
    text = folder / "text.jsonl"
    definition = folder / "tokenizer.json"
    text.write_text("".join(json.dumps({"text": document}) + "\n" for document in (sentence, OTHER_DOCUMENT)))
    definition.write_text(tokenizer.definition(), encoding="utf-8")
    corpus = data.prepare(data.Settings((str(text),), tokenizer=str(definition)), folder / "corpus")
    start, *_, middle, stop = corpus.documents
    return data.Rows(corpus, np.array([[start, middle], [middle, stop]]))


def visible_corruption(task: Task, rows: data.Rows, seed: int) -> Any:
    """A short sentence often comes out unchanged, so take the first draw that shows the objective at work."""
    draws = [task.batch(rows, [0], torch.Generator().manual_seed(100 * seed + attempt)) for attempt in range(100)]
    if task.heads[""][:1] == ("original",):
        return max(draws, key=lambda batch: len(batch.labels[batch.labels != IGNORE].unique()))
    return max(draws, key=lambda batch: bool((batch.ids == task.vocab.mask_id).any()))


def objectives_to_show(settings: Settings, source: Checkpoint | None) -> list[str]:
    if source is None:
        return [settings.objective] if settings.objective else list(OBJECTIVES)
    kind = source.head.kind or ""
    if kind not in {*OBJECTIVES, *SYSTEMS} or settings.objective not in (None, kind):
        raise UserError(f"{settings.ckpt} has no head for {settings.objective or 'a pretraining objective'}")
    if settings.tokenizer:
        raise UserError("a checkpoint brings its own tokenizer: leave --tokenizer out")
    return [kind]


def tasks_to_show(
    names: Sequence[str], settings: Settings, source: Checkpoint | None, tokenizer: tokenizers.Tokenizer
) -> list[Task]:
    """As the checkpoint was trained, where no flag says otherwise."""
    trained = train.Settings(**source.settings) if source else train.Settings()
    length = source.config.max_length if source else trained.seq_len
    uses_stop_words = names[0] in ("token_type", "stop_word")  # for any other, their file need not exist any more
    stop_words = read_stop_words(trained.stop_words if uses_stop_words else "english")
    vocab = Vocabulary.from_texts(tokenizer.texts(), tokenizer.mask_id, stop_words)
    tasks = []
    for name in names:
        rate = settings.rate or trained.rate
        if rate:
            rate = min(rate, (OBJECTIVES.get(name) or SYSTEMS[name]).max_rate)
        own = train.Settings(name, seq_len=length, rate=rate, corruptions=settings.corruptions or trained.corruptions)
        tasks.append(SYSTEMS.get(name, train.PaperTask)(tokenizer, vocab, own))
    return tasks


def main(argv: Sequence[str] | None = None) -> None:
    settings = Settings(**cli.parse(Settings, __doc__, argv))
    source = pretrained.load(settings.ckpt) if settings.ckpt else None
    names = objectives_to_show(settings, source)
    if settings.corruptions and names != ["bart"]:
        raise UserError("--corruptions goes with --objective bart")
    if source:
        tokenizer = tokenizers.Tokenizer(source.tokenizer)
    else:
        tokenizer = tokenizer_files.load(settings.tokenizer) if settings.tokenizer else default_tokenizer()
    tasks = tasks_to_show(names, settings, source, tokenizer)
    colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")

    with tempfile.TemporaryDirectory() as folder:
        rows = rows_of(settings.sentence, tokenizer, Path(folder))
        count = int(rows.index[0, 1])
        most = tasks[0].settings.seq_len - 4
        if count > most:
            raise UserError(f"the sentence has {count} tokens; give one of at most {most}")
        for name, task in zip(names, tasks, strict=True):
            about = OBJECTIVES[name].corrupt.__doc__ if name in OBJECTIVES else task.__doc__
            first_line, _, _ = (about or "").partition("\n")
            print(f"{name}: {first_line}")
            view = views.View(task, visible_corruption(task, rows, settings.seed), tokenizer, source)
            print(view.show(rows.row(0).tolist(), colour), end="\n\n")
    print("A dot is not scored. Draws that change nothing are passed over; --seed shows others.")
