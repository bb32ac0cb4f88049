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
from extras.bart import CORRUPTIONS
from extras.systems import SYSTEMS
from objectives import IGNORE, OBJECTIVES
from support import checkpoint, cli, pretrained, sources
from support import tokenizer as tokenizers
from support.cli import UserError, option
from support.task import Task
from support.text import SURROGATE
from tools import _views as views

__all__ = ["main"]

OTHER_DOCUMENT = "Rain fell on the hills all night. By morning the river was high."  # for mlm_nsp


@dataclass(frozen=True)
class Settings:
    sentence: str = option(cli.REQUIRED, "any text, in quotes", positional=True)
    objective: str | None = option(None, "(default: the checkpoint's, or the paper's)", [*OBJECTIVES, *SYSTEMS])
    ckpt: str | None = option(None, "also show what this pretrained model predicts", cli.path)
    tokenizer: str | None = option(None, f"without --ckpt (default: {tokenizers.ROBERTA})")
    rate: float | None = option(None, "of each corruption (default: the checkpoint's, or the paper's)", cli.fraction)
    corruptions: tuple[str, ...] = option((), "for bart (default: the checkpoint's)", CORRUPTIONS, nargs="+")
    seed: int = option(1, "of the corruption", cli.at_least(0))


def default_tokenizer() -> tokenizers.Tokenizer:
    try:
        return tokenizers.load(tokenizers.ROBERTA)
    except UserError:
        cli.note("RoBERTa's tokenizer is out of reach, so this uses one trained on the built-in sample")
        return tokenizers.train(filter(None, sources.sample()), 8192)


def rows_of(sentence: str, tokenizer: tokenizers.Tokenizer, folder: Path) -> data.Rows:
    """The sentence, prepared as any corpus is, as row 0; and another document as row 1."""
    if SURROGATE.search(sentence):
        raise UserError("the sentence is not valid in this terminal's encoding")
    if not tokenizer.encode([sentence.strip()])[0]:
        raise UserError("the sentence is empty")
    text, definition = folder / "text.jsonl", folder / "tokenizer.json"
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


def main(argv: Sequence[str] | None = None) -> None:
    settings = Settings(**cli.parse(Settings, __doc__, argv))
    source = pretrained.load(settings.ckpt) if settings.ckpt else None
    names = [settings.objective] if settings.objective else list(OBJECTIVES)
    if source:
        kind = source["head"]["kind"]
        if kind not in ([settings.objective] if settings.objective else [*OBJECTIVES, *SYSTEMS]):
            raise UserError(f"{settings.ckpt} has no head for {settings.objective or 'a pretraining objective'}")
        if settings.tokenizer:
            raise UserError("a checkpoint brings its own tokenizer: leave --tokenizer out")
        names, tokenizer = [kind], tokenizers.Tokenizer(source["tokenizer"])
    else:
        tokenizer = tokenizers.load(settings.tokenizer) if settings.tokenizer else default_tokenizer()
    if settings.corruptions and names != ["bart"]:
        raise UserError("--corruptions goes with --objective bart")

    trained_with = source.get("settings", {}) if source else {}
    kept = ["rate", "corruptions", *["stop_words"] * (names in (["token_type"], ["stop_word"]))]
    flags = {key: value for key in kept if (value := getattr(settings, key, None) or trained_with.get(key))}
    length = checkpoint.config_of(source).max_length if source else train.Settings.seq_len
    with tempfile.TemporaryDirectory() as folder:
        rows = rows_of(settings.sentence, tokenizer, Path(folder))
        if (count := int(rows.index[0, 1])) > length - 4:
            raise UserError(f"the sentence has {count} tokens; give one of at most {length - 4}")
        for name in names:
            objective = OBJECTIVES.get(name) or SYSTEMS[name]
            capped = {"rate": min(flags["rate"], objective.max_rate)} if "rate" in flags else {}
            task = train.task_of(train.Settings(name, seq_len=length, **flags | capped), tokenizer)
            about = OBJECTIVES[name].corrupt.__doc__ if name in OBJECTIVES else objective.__doc__
            print(f"{name}: {(about or '').partition(chr(10))[0]}")
            view = views.View(task, visible_corruption(task, rows, settings.seed), tokenizer, source)
            print(view.show(rows.row(0).tolist(), sys.stdout.isatty() and not os.environ.get("NO_COLOR")), end="\n\n")
    print("A dot is not scored. Draws that change nothing are passed over; --seed shows others.")


if __name__ == "__main__":
    cli.run(main)
