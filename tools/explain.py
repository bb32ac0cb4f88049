"""Show what each objective does to a sentence, as in the paper's Figure 1: python -m tools.explain "any sentence" """

import json
import os
import re
import shutil
import sys
import tempfile
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import data
import train
from extras import checkpoints
from extras.huggingface import other_tokenizers
from extras.objectives import SYSTEMS, choices, members, new_system, objective_name, parts
from extras.objectives.bart import BartBatch, BartNetwork
from extras.objectives.base import System
from extras.objectives.electra import ElectraBatch
from extras.objectives.pairs import PairBatch
from extras.objectives.sums import Sum
from extras.pretraining.command import stop_words_for
from extras.pretraining.settings import CORRUPTIONS
from extras.pretraining.settings import Settings as RunSettings
from extras.readers.text import SURROGATE
from model import Config, Encoder, MaskedLM, Network
from objectives import IGNORE, OBJECTIVES, STOP_WORDS, Vocabulary, predict
from support import checkpoint, cli, sources
from support import tokenizer as tokenizers
from support.checkpoint import Checkpoint
from support.cli import UserError, option
from support.run_folder import title
from support.tokenizer import Tokenizer

__all__ = ["main"]

RED, GREEN, YELLOW = "31", "32", "33"
MASK = re.compile(r"\s*(?:<mask>|\[MASK\])", re.IGNORECASE)  # it stands for a token together with its space
GUESSES = 5
OTHER_DOCUMENT = "Rain fell on the hills all night. By morning the river was high."  # for mlm_nsp
Cell = tuple[str, str | None]  # text and colour
AnyBatch = train.Batch | BartBatch | ElectraBatch | PairBatch
Lines = dict[str, list[Cell]]


# One corrupted sequence as aligned lines of text, for each kind of batch.


@dataclass
class View:
    system: System
    batch: Any  # of one sequence
    tokenizer: Tokenizer
    ckpt: Checkpoint | None

    @cached_property
    def network(self) -> Network:
        """The checkpoint's, or an untrained one."""
        torch.manual_seed(0)
        if not self.ckpt:
            return self.system.network(Encoder(Config.of_size("tiny", self.tokenizer.size))).eval()
        network = self.system.network(checkpoints.encoder_of(self.ckpt))
        return checkpoint.load_weights(network, self.ckpt.weights).eval()

    def token(self, index: int) -> str:
        return printable(self.tokenizer, index)

    def tokens(self, ids: Tensor, original: Tensor) -> list[Cell]:
        """Those that differ from the `original` are marked."""
        pairs = zip(ids.tolist(), original.tolist(), strict=True)
        return [(self.token(x), YELLOW if x != y else None) for x, y in pairs]

    def labels(
        self, head: str, labels: Tensor, logits: Tensor | None, titles: Sequence[str] = ("labels", "predicted")
    ) -> Lines:
        """With a checkpoint, also what its `logits` for the scored tokens predict."""
        classes = [name.replace(" ", "-") for name in self.system.heads[head]]

        def cell(label: float, colour: str | None = None) -> Cell:
            if label == IGNORE:
                return ".", None
            if len(classes) == 1:
                return f"{label:.3g}", None
            return classes[int(label)] if classes else self.token(int(label)), colour

        lines = {titles[0]: [cell(label) for label in labels.tolist()]}
        if self.ckpt and logits is not None:
            predicted = logits if len(classes) == 1 else predict(logits)
            guesses = labels.masked_scatter(labels != IGNORE, predicted.to(labels))
            pairs = zip(guesses.tolist(), labels.tolist(), strict=True)
            lines[titles[1]] = [cell(guess, GREEN if guess == label else RED) for guess, label in pairs]
        return lines

    @torch.no_grad()
    def blocks(self, original: Tensor) -> list[Lines]:
        if isinstance(self.batch, BartBatch):
            return [self.rebuilding(original.tolist())]
        if isinstance(self.batch, PairBatch):
            return self.pair()
        if isinstance(self.batch, ElectraBatch):
            lines = self.electra(original)
        else:
            lines = self.by_part(original) if isinstance(self.system, Sum) else self.plain(original)
        return [{name: cells[1:-1] for name, cells in lines.items()}]

    def corruption(self, original: Tensor, name: str = "corrupted") -> Lines:
        return {"tokens": self.tokens(original, original), name: self.tokens(self.batch.ids[0], original)}

    def logits(self) -> list[Tensor]:
        """Each head's, for the tokens that it scores."""
        _, outputs = self.system.loss_sums(self.network, self.system.pack(self.batch))
        return [logits for logits, _ in outputs]

    def plain(self, original: Tensor) -> Lines:
        labels = self.batch.labels[0]
        logits = self.network(self.batch.ids, self.batch.mask)[0, labels != IGNORE] if self.ckpt else None
        return self.corruption(original) | self.labels("", labels, logits)

    def by_part(self, original: Tensor) -> Lines:
        lines = self.corruption(original)
        for head, labels, logits in zip(self.system.heads, self.batch.labels[0].T, self.logits(), strict=True):
            lines |= self.labels(head, labels, logits, [f"{head}labels", f"{head}predicted"])
        return lines

    def pair(self) -> list[Lines]:
        labels = self.batch.labels[0]
        original = torch.where(labels == IGNORE, self.batch.ids[0], labels)
        token_logits, pair_logits = self.logits() if self.ckpt else (None, None)
        about_pair = self.labels("pair_", self.batch.pair_labels[0, :1], pair_logits, ["pair", "guessed"])
        return [self.corruption(original) | self.labels("", labels, token_logits), about_pair]

    def electra(self, original: Tensor) -> Lines:
        """Without a checkpoint, the samples are those of an untrained generator."""
        _, (filled,), verdicts = self.network(self.system.pack(self.batch))
        labels = (filled != original).long().masked_fill(~self.batch.text[0], IGNORE)
        lines = self.corruption(original, "masked") | {"corrupted": self.tokens(filled, original)}
        return lines | self.labels("discriminator_", labels, verdicts)

    def rebuilding(self, original: list[int]) -> Lines:
        """The labels are the original tokens; the prediction is the decoder's greedy reconstruction."""
        ids = self.batch.ids[self.batch.ids != self.tokenizer.pad_id]
        end = self.tokenizer.sep_id
        corrupted = [(self.token(x), YELLOW if x == self.tokenizer.mask_id else None) for x in ids[1:-1].tolist()]
        lines: Lines = {"tokens": [(self.token(x), None) for x in original[1:-1]], "corrupted": corrupted}
        if self.ckpt and isinstance(self.network, BartNetwork):
            limit = min(2 * len(original), self.network.encoder.config.max_length)
            written = self.network.rebuild(ids[None], end, limit)[0, 1:].tolist()
            pairs = zip_longest(written, original[1:])
            lines["rebuilt"] = [(self.token(x), GREEN if x == y else RED) for x, y in pairs if x not in (None, end)]
        return lines


def printable(tokenizer: Tokenizer, index: int) -> str:
    text = tokenizer.decode([index]).strip(" ") or "\u2423"
    return text if text.isprintable() else ascii(text)[1:-1]


def width(text: str) -> int:
    return sum(0 if unicodedata.combining(c) else 1 + (unicodedata.east_asian_width(c) in "WF") for c in text)


def render(lines: Lines) -> str:
    """Aligned columns, continued below when they pass the terminal's width."""
    colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    room = shutil.get_terminal_size((100, 24)).columns
    margin = max(11, *(len(name) + 2 for name in lines))
    blocks = []
    used = room
    for column in zip_longest(*lines.values(), fillvalue=("", None)):
        size = 1 + max(width(text) for text, _ in column)
        if used + size > room:
            blocks.append([f"  {name:{margin}}" for name in lines])
            used = 2 + margin
        used += size
        for i, (text, code) in enumerate(column):
            shown = f"\x1b[{code}m{text}\x1b[0m" if colour and code else text
            blocks[-1][i] += shown + " " * (size - width(text))
    return "\n\n".join("\n".join(line.rstrip() for line in block) for block in blocks)


@torch.no_grad()
def fill_masks(sentence: str, ckpt: Checkpoint) -> None:
    """Print the likeliest tokens for each mask that a user typed. Nowhere else does a text become the mask token."""
    tokenizer = Tokenizer(ckpt.tokenizer)
    first, *others = tokenizer.encode(MASK.split(sentence))
    for piece in others:
        first += [tokenizer.mask_id, *piece]
    if len(first) > (most := ckpt.config.max_length - 2):
        raise UserError(f"the sentence has {len(first)} tokens; give one of at most {most}")
    ids = torch.tensor([tokenizer.join(first)[0]])
    network = checkpoint.load_weights(MaskedLM(checkpoints.encoder_of(ckpt)), ckpt.weights).eval()
    logits = network(ids, torch.ones_like(ids), scored=ids == tokenizer.mask_id)
    for number, probabilities in enumerate(logits[:, : tokenizer.size].softmax(1), 1):
        best = zip(*probabilities.topk(GUESSES), strict=True)
        print(f"mask {number}:  " + "   ".join(f"{printable(tokenizer, int(id))} {share:.1%}" for share, id in best))


# The command.


@dataclass(frozen=True)
class Settings:
    sentence: str = option(cli.REQUIRED, "any text, in quotes; --ckpt fills a <mask> in it, if it can", positional=True)
    objective: str | None = option(None, f"{choices()} (default: the checkpoint's, or the paper's)", objective_name)
    ckpt: str | None = option(None, "also show what this pretrained model predicts", cli.path)
    tokenizer: str | None = option(None, f"used when there is no --ckpt (default: {tokenizers.ROBERTA})")
    rate: float | None = option(None, "the corruption rate (default: the checkpoint's, or the paper's)", cli.fraction)
    corruptions: tuple[str, ...] = option((), "for bart (default: the checkpoint's)", CORRUPTIONS, nargs="+")
    seed: int = option(1, "another seed corrupts other tokens", cli.at_least(0))


def default_tokenizer() -> Tokenizer:
    try:
        return other_tokenizers.load(tokenizers.ROBERTA)
    except UserError:
        cli.note("RoBERTa's tokenizer is out of reach, so this uses one trained on the built-in sample")
        return tokenizers.train(filter(None, sources.sample()), 8192)


def sequences_of(sentence: str, tokenizer: Tokenizer, folder: Path) -> data.Rows:
    """The sentence, prepared as any corpus is, as sequence 0; and another document as sequence 1."""
    if not tokenizer.encode([sentence.strip()])[0]:
        raise UserError("the sentence is empty")
    text = folder / "text.jsonl"
    definition = folder / "tokenizer.json"
    text.write_text("".join(json.dumps({"text": document}) + "\n" for document in (sentence, OTHER_DOCUMENT)))
    definition.write_text(tokenizer.definition(), encoding="utf-8")
    corpus = data.prepare(data.Settings((str(text),), tokenizer=str(definition)), folder / "corpus")
    start, *_, middle, stop = corpus.documents
    return data.Rows(corpus, np.array([[start, middle], [middle, stop]]))


def visible_corruption(system: System, rows: data.Rows, seed: int) -> AnyBatch:
    """A short sentence often comes out unchanged, so take the first draw that shows the objective at work."""
    draws = [system.batch(rows, [0], torch.Generator().manual_seed(100 * seed + attempt)) for attempt in range(100)]

    def variety(batch: AnyBatch) -> tuple[bool, int]:
        """Whether it has a mask, and how many classes occur."""
        by_head = batch.labels.view(batch.labels.size(1), -1).T  # a sum has labels for each head
        pairs = zip(by_head, system.heads.values(), strict=False)
        occurring = [len(labels[labels != IGNORE].unique()) for labels, classes in pairs if classes]
        return bool((batch.ids == system.vocab.mask_id).any()), sum(occurring)

    return max(draws, key=variety)


def objectives_to_show(settings: Settings, ckpt: Checkpoint | None) -> list[str]:
    if ckpt is None:
        return [settings.objective] if settings.objective else list(OBJECTIVES)
    kind = ckpt.head.kind or ""
    name = settings.objective or kind
    if kind in ("", "sequence", "span", "token") or title(name) != title(kind):
        raise UserError(f"{settings.ckpt} has no head for {settings.objective or 'a pretraining objective'}")
    if parts.files(kind) and not settings.objective:
        raise UserError(f"a checkpoint never runs a file by itself: add --objective {kind}")
    return [name]


def described(name: str, system: System) -> str:
    """The first line of its docstring."""
    first, *others = members(name)
    docstring = first.corrupt.__doc__ if name not in SYSTEMS and not others else system.__doc__
    return (docstring or "").strip().partition("\n")[0]


def systems_to_show(
    names: list[str], settings: Settings, ckpt: Checkpoint | None, tokenizer: Tokenizer
) -> list[System]:
    """As the checkpoint was trained, where no flag says otherwise."""
    trained = RunSettings(**ckpt.settings) if ckpt else RunSettings()
    length = ckpt.config.max_length if ckpt else trained.seq_len
    uses_stop_words = any(part.file or part.name in ("token_type", "stop_word") for part in parts.split(names[0]))
    stop_words = stop_words_for(trained) if uses_stop_words else STOP_WORDS  # their file may be gone
    vocab = Vocabulary.from_texts(tokenizer.texts(), tokenizer.mask_id, stop_words)
    systems = []
    for name in names:
        rate = settings.rate or trained.rate
        if rate:
            rate = min(rate, *(member.max_rate for member in members(name)))
        own = RunSettings(name, seq_len=length, rate=rate, corruptions=settings.corruptions or trained.corruptions)
        systems.append(new_system(own, tokenizer, vocab))
    return systems


def main(argv: Sequence[str] | None = None) -> None:
    settings = Settings(**cli.parse(Settings, __doc__, argv))
    ckpt = checkpoints.load(settings.ckpt) if settings.ckpt else None
    if SURROGATE.search(settings.sentence):
        raise UserError("the sentence is not valid in this terminal's encoding")
    if ckpt and settings.tokenizer:
        raise UserError("a checkpoint brings its own tokenizer: leave --tokenizer out")
    if MASK.search(settings.sentence):
        if ckpt and checkpoints.has_mlm_head(ckpt):
            return fill_masks(settings.sentence, ckpt)
        cli.note("only a --ckpt with a masked-LM head can fill a mask, so here it is text")
    names = objectives_to_show(settings, ckpt)
    if settings.corruptions and names != ["bart"]:
        raise UserError("--corruptions goes with --objective bart")
    if ckpt:
        tokenizer = Tokenizer(ckpt.tokenizer)
    else:
        tokenizer = other_tokenizers.load(settings.tokenizer) if settings.tokenizer else default_tokenizer()
    systems = systems_to_show(names, settings, ckpt, tokenizer)

    with tempfile.TemporaryDirectory() as folder:
        rows = sequences_of(settings.sentence, tokenizer, Path(folder))
        if (count := int(rows.index[0, 1])) > (most := systems[0].settings.seq_len - 4):
            raise UserError(f"the sentence has {count} tokens; give one of at most {most}")
        for name, system in zip(names, systems, strict=True):
            system.vocab = replace(system.vocab, counts=torch.tensor(rows.corpus.counts()))
            if any(b".counts" in path.read_bytes() for path in parts.files(name)):
                cli.note("here vocab.counts are those of the sentence itself; in training they are the corpus's")
            if isinstance(system, Sum):
                system.check_rules(torch.from_numpy(rows.batch([0, 1])))
            print(f"{name}: {described(name, system)}")
            view = View(system, visible_corruption(system, rows, settings.seed), tokenizer, ckpt)
            print(*map(render, view.blocks(torch.from_numpy(rows.row(0)))), sep="\n", end="\n\n")
    print("Another --seed corrupts other tokens. Where a label is shown as a dot, the token is not scored.")


if __name__ == "__main__":
    cli.run(main)
