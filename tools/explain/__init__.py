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
from extras.systems import choices, members, objective_name, parts, task_type
from extras.systems.bart import CORRUPTIONS
from extras.systems.sums import Sum
from objectives import IGNORE, OBJECTIVES, Objective, Vocabulary
from support import cli
from support.cli import UserError, option
from support.corpus import sources, tokenizer_files
from support.corpus import tokenizer as tokenizers
from support.corpus.stop_words import read_stop_words
from support.seams.task import Task
from support.text import SURROGATE
from support.weights import checkpoint, pretrained
from support.weights.checkpoint import Checkpoint
from tools.explain import filling, views

__all__ = ["main"]

OTHER_DOCUMENT = "Rain fell on the hills all night. By morning the river was high."  # for mlm_nsp


@dataclass(frozen=True)
class Settings:
    sentence: str = option(cli.REQUIRED, "any text, in quotes; --ckpt fills a <mask> in it, if it can", positional=True)
    objective: str | None = option(None, f"{choices()} (default: the checkpoint's, or the paper's)", objective_name)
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

    def variety(batch: Any) -> tuple[bool, int]:
        """Whether it has a mask, and how many classes occur."""
        by_head = batch.labels.view(batch.labels.size(1), -1).T  # a sum has labels for each head
        pairs = zip(by_head, task.heads.values(), strict=False)
        occurring = [len(labels[labels != IGNORE].unique()) for labels, classes in pairs if classes]
        return bool((batch.ids == task.vocab.mask_id).any()), sum(occurring)

    return max(draws, key=variety)


def objectives_to_show(settings: Settings, source: Checkpoint | None) -> list[str]:
    if source is None:
        return [settings.objective] if settings.objective else list(OBJECTIVES)
    kind = source.head.kind or ""
    name = settings.objective or kind
    if kind in ("", "sequence", "span", "token") or parts.title(name) != parts.title(kind):
        raise UserError(f"{settings.ckpt} has no head for {settings.objective or 'a pretraining objective'}")
    if parts.files(kind) and not settings.objective:
        raise UserError(f"a checkpoint never runs a file by itself: add --objective {kind}")
    return [name]


def described(name: str, task: Task) -> str:
    """The first line of its docstring."""
    first, *others = members(name)
    about = first.corrupt.__doc__ if isinstance(first, Objective) and not others else task.__doc__
    return (about or "").strip().partition("\n")[0]


def tasks_to_show(
    names: Sequence[str], settings: Settings, source: Checkpoint | None, tokenizer: tokenizers.Tokenizer
) -> list[Task]:
    """As the checkpoint was trained, where no flag says otherwise."""
    trained = train.Settings(**source.settings) if source else train.Settings()
    length = source.config.max_length if source else trained.seq_len
    uses_stop_words = any(part.file or part.name in ("token_type", "stop_word") for part in parts.split(names[0]))
    stop_words = read_stop_words(trained.stop_words if uses_stop_words else "english")  # their file may be gone
    vocab = Vocabulary.from_texts(tokenizer.texts(), tokenizer.mask_id, stop_words)
    tasks = []
    for name in names:
        rate = settings.rate or trained.rate
        if rate:
            rate = min(rate, *(member.max_rate for member in members(name)))
        own = train.Settings(name, seq_len=length, rate=rate, corruptions=settings.corruptions or trained.corruptions)
        tasks.append(task_type(name, train.PaperTask)(tokenizer, vocab, own))
    return tasks


def main(argv: Sequence[str] | None = None) -> None:
    settings = Settings(**cli.parse(Settings, __doc__, argv))
    source = pretrained.load(settings.ckpt) if settings.ckpt else None
    if SURROGATE.search(settings.sentence):
        raise UserError("the sentence is not valid in this terminal's encoding")
    if source and settings.tokenizer:
        raise UserError("a checkpoint brings its own tokenizer: leave --tokenizer out")
    if filling.MASK.search(settings.sentence):
        if source and checkpoint.has_mlm_head(source):
            return print(filling.show(settings.sentence, source))
        cli.note("only a --ckpt with a masked-LM head can fill a mask, so here it is text")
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
            if isinstance(task, Sum):
                task.check_rules(torch.from_numpy(rows.batch([0, 1])))
            print(f"{name}: {described(name, task)}")
            view = views.View(task, visible_corruption(task, rows, settings.seed), tokenizer, source)
            print(view.show(rows.row(0).tolist(), colour), end="\n\n")
    print("A dot is not scored. Draws that change nothing are passed over; --seed shows others.")
