"""Show what each objective does to a sentence, as in the paper's Figure 1: python -m tools.explain "any sentence" """

import os
import shutil
import sys
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

import torch

import train
from objectives import IGNORE, OBJECTIVES, Vocabulary, predict
from support import checkpoint, cli, pretrained, sources
from support import tokenizer as tokenizers
from support.cli import UserError, option
from support.stop_words import read_stop_words
from support.text import SURROGATE

__all__ = ["main"]

YELLOW, GREEN, RED = "33", "32", "31"
Cell = tuple[str, str | None]  # text and colour


@dataclass(frozen=True)
class Settings:
    sentence: str = option(cli.REQUIRED, "any text, in quotes", positional=True)
    objective: str | None = option(None, "only this one (default: the checkpoint's, or all)", list(OBJECTIVES))
    ckpt: str | None = option(None, "also show what this pretrained model predicts", cli.path)
    tokenizer: str | None = option(None, f"without --ckpt (default: {tokenizers.ROBERTA})")
    rate: float | None = option(None, "of each corruption (default: the checkpoint's, or the paper's)", cli.fraction)
    seed: int = option(1, "of the corruption", cli.at_least(0))


def default_tokenizer() -> tokenizers.Tokenizer:
    try:
        return tokenizers.load(tokenizers.ROBERTA)
    except UserError:
        cli.note("RoBERTa's tokenizer is out of reach, so this uses one trained on the built-in sample")
        return tokenizers.train(filter(None, sources.sample()), 8192)


def visible_corruption(task: train.Task, ids: torch.Tensor, seed: int) -> train.Batch:
    """A short sentence often comes out unchanged, so take the first draw that shows the objective at work."""
    draws = [task.batch(ids, 100 * seed + attempt) for attempt in range(100)]
    is_detection = task.objective.classes[:1] == ("original",)
    return max(
        draws, key=lambda b: len(b.labels[b.ids != ids].unique()) if is_detection else bool((b.ids != ids).any())
    )


def width(text: str) -> int:
    return sum(0 if unicodedata.combining(c) else 1 + (unicodedata.east_asian_width(c) in "WF") for c in text)


def render(rows: dict[str, list[Cell]], colour: bool) -> str:
    """Aligned columns, continued below when they pass the terminal's width."""
    room, blocks = shutil.get_terminal_size((100, 24)).columns, []
    used = room
    for column in zip(*rows.values(), strict=True):
        size = 1 + max(width(text) for text, _ in column)
        if used + size > room:
            blocks.append([f"  {name:11}" for name in rows])
            used = 13
        used += size
        for i, (text, code) in enumerate(column):
            blocks[-1][i] += (f"\x1b[{code}m{text}\x1b[0m" if colour and code else text) + " " * (size - width(text))
    return "\n\n".join("\n".join(line.rstrip() for line in block) for block in blocks)


def explain(
    task: train.Task,
    ids: torch.Tensor,
    seed: int,
    tokenizer: tokenizers.Tokenizer,
    source: checkpoint.Checkpoint | None,
) -> dict[str, list[Cell]]:
    def token(index: int) -> str:
        text = tokenizer.decode([index]).strip(" ") or "\u2423"
        return text if text.isprintable() else ascii(text)[1:-1]

    def name(label: int) -> str:
        return task.objective.classes[label].replace(" ", "-") if task.objective.classes else token(label)

    batch = visible_corruption(task, ids, seed)
    before, after, labels = (tensor[0, 1:-1].tolist() for tensor in (ids, batch.ids, batch.labels))
    marks = [YELLOW if old != new else None for old, new in zip(before, after, strict=True)]
    rows: dict[str, list[Cell]] = {
        "tokens": [(token(index), None) for index in before],
        "corrupted": [(token(index), mark) for index, mark in zip(after, marks, strict=True)],
        "labels": [("." if y == IGNORE else name(y), mark) for y, mark in zip(labels, marks, strict=True)],
    }
    if source:
        network = task.network(checkpoint.encoder_of(source)).eval()
        checkpoint.load_weights(network, source["model"])
        with torch.no_grad():
            guesses = predict(network(batch.ids, batch.mask))[0, 1:-1].tolist()
        pairs = zip(guesses, labels, strict=True)
        rows["predicted"] = [(".", None) if y == IGNORE else (name(x), GREEN if x == y else RED) for x, y in pairs]
    return rows


def main(argv: Sequence[str] | None = None) -> None:
    settings = Settings(**cli.parse(Settings, __doc__, argv))
    source = pretrained.load(settings.ckpt) if settings.ckpt else None
    names = [settings.objective] if settings.objective else list(OBJECTIVES)
    if source:
        if source["head"]["kind"] not in names:
            raise UserError(f"{settings.ckpt} has no head for {settings.objective or 'a pretraining objective'}")
        if settings.tokenizer:
            raise UserError("a checkpoint brings its own tokenizer: leave --tokenizer out")
        names, tokenizer = [source["head"]["kind"]], tokenizers.Tokenizer(source["tokenizer"])
    else:
        tokenizer = tokenizers.load(settings.tokenizer) if settings.tokenizer else default_tokenizer()

    if SURROGATE.search(settings.sentence):
        raise UserError("the sentence is not valid in this terminal's encoding")
    (text,) = tokenizer.encode([unicodedata.normalize("NFC", " ".join(settings.sentence.split()))])
    limit = checkpoint.config_of(source).max_length - 2 if source else 510
    if not 0 < len(text) <= limit:
        raise UserError(f"the sentence has {len(text)} tokens; give one of 1 to {limit}")

    trained_with = source.get("settings", {}) if source else {}
    stop_words = read_stop_words(trained_with.get("stop_words", "english") if "token_type" in names else "english")
    vocab = Vocabulary.from_texts(tokenizer.texts(), tokenizer.mask_id, stop_words)
    rate, ids = settings.rate or trained_with.get("rate"), torch.tensor([tokenizer.join(text)[0]])
    for name in names:
        objective = OBJECTIVES[name]
        task = train.Task(objective, vocab, tokenizer.pad_id, rate and min(rate, objective.max_rate))
        print(f"{name}: {(objective.corrupt.__doc__ or '').partition(chr(10))[0]}")
        rows = explain(task, ids, settings.seed, tokenizer, source)
        print(render(rows, colour=sys.stdout.isatty() and not os.environ.get("NO_COLOR")), end="\n\n")
    print("A dot is not scored. Draws that change nothing are passed over; --seed shows others.")


if __name__ == "__main__":
    cli.run(main)
