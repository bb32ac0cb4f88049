"""One corrupted row as aligned lines of text, for each kind of batch that tools.explain meets."""

import shutil
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest
from typing import Any

import torch

from extras.systems.bart import BartBatch
from extras.systems.electra import ElectraBatch
from extras.systems.pairs import PairBatch
from extras.systems.sums import Sum
from model import Config, Encoder
from objectives import IGNORE, predict
from support.corpus.tokenizer import Tokenizer
from support.runtime import Runtime
from support.weights import checkpoint

YELLOW = "33"
GREEN = "32"
RED = "31"
Cell = tuple[str, str | None]  # text and colour
Lines = dict[str, list[Cell]]


@dataclass
class View:
    task: Any
    batch: Any  # of one row
    tokenizer: Tokenizer
    source: checkpoint.Checkpoint | None

    @cached_property
    def network(self) -> Any:
        """The checkpoint's, or an untrained one."""
        torch.manual_seed(0)
        if not self.source:
            return self.task.network(Encoder(Config.of_size("tiny", self.tokenizer.size))).eval()
        network = self.task.network(checkpoint.encoder_of(self.source)).eval()
        checkpoint.load_weights(network, self.source.weights)
        return network

    def token(self, index: int) -> str:
        return printable(self.tokenizer, index)

    def tokens(self, ids: Sequence[int], beside: Sequence[int] | None = None) -> list[Cell]:
        """Those that differ from `beside` are marked."""
        return [(self.token(x), YELLOW if x != y else None) for x, y in zip(ids, beside or ids, strict=True)]

    def labels(self, head: str, labels: Sequence[int], guesses: Sequence[int] | None = None) -> list[Cell]:
        classes = [name.replace(" ", "-") for name in self.task.heads[head]]
        cells: list[Cell] = []
        for label, shown in zip(labels, guesses or labels, strict=True):
            if label == IGNORE:
                cells.append((".", None))
                continue
            verdict = GREEN if shown == label else RED
            cells.append((classes[shown] if classes else self.token(shown), verdict if guesses else None))
        return cells

    @torch.no_grad()
    def show(self, original: list[int], colour: bool) -> str:
        if isinstance(self.batch, BartBatch):
            return render(self.rebuilding(original), colour)
        if isinstance(self.batch, PairBatch):
            return "\n".join(render(lines, colour) for lines in self.pair())
        if isinstance(self.batch, ElectraBatch):
            lines = self.electra(original)
        else:
            lines = self.by_part(original) if isinstance(self.task, Sum) else self.plain(original)
        return render({name: cells[1:-1] for name, cells in lines.items()}, colour)

    def plain(self, original: list[int]) -> Lines:
        ids = self.batch.ids[0].tolist()
        labels = self.batch.labels[0].tolist()
        lines = {"tokens": self.tokens(original), "corrupted": self.tokens(ids, original)}
        lines["labels"] = self.labels("", labels)
        if self.source:
            guesses = predict(self.network(self.batch.ids, self.batch.mask))[0]
            lines["predicted"] = self.labels("", labels, guesses.tolist())
        return lines

    def by_part(self, original: list[int]) -> Lines:
        lines = {"tokens": self.tokens(original), "corrupted": self.tokens(self.batch.ids[0].tolist(), original)}
        outputs = self.task.loss(self.network, self.batch, self.batch, Runtime("cpu"))[1]
        for head, labels, (logits, _) in zip(self.task.heads, self.batch.labels[0].T, outputs, strict=True):
            lines[f"{head}labels"] = self.labels(head, labels.tolist())
            if self.source:
                guesses = labels.masked_scatter(labels != IGNORE, predict(logits))
                lines[f"{head}predicted"] = self.labels(head, labels.tolist(), guesses.tolist())
        return lines

    def pair(self) -> tuple[Lines, Lines]:
        ids = self.batch.ids[0]
        labels = self.batch.labels[0]
        answer = self.batch.pair_labels[0, :1].tolist()
        original = torch.where(labels == IGNORE, ids, labels).tolist()
        lines = {"tokens": self.tokens(original), "corrupted": self.tokens(ids.tolist(), original)}
        lines["labels"] = self.labels("", labels.tolist())
        about_pair = {"pair": self.labels("pair_", answer)}
        if self.source:
            (tokens, _), (pair, _) = self.task.loss(self.network, self.batch, self.batch, Runtime("cpu"))[1]
            guesses = labels.masked_scatter(labels != IGNORE, predict(tokens))
            lines["predicted"] = self.labels("", labels.tolist(), guesses.tolist())
            about_pair["guessed"] = self.labels("pair_", answer, predict(pair).tolist() or answer)
        return lines, about_pair

    def electra(self, original: list[int]) -> Lines:
        """Without a checkpoint, the samples are those of an untrained generator."""
        batch = self.batch
        _, filled, verdicts = self.network(self.task.pack(batch, batch))
        labels = (filled != torch.tensor(original)).long().masked_fill(~batch.text, IGNORE)[0]
        lines = {"tokens": self.tokens(original), "masked": self.tokens(batch.ids[0].tolist(), original)}
        lines["corrupted"] = self.tokens(filled[0].tolist(), original)
        lines["labels"] = self.labels("discriminator_", labels.tolist())
        if self.source:
            guesses = labels.masked_scatter(batch.text[0], predict(verdicts))
            lines["predicted"] = self.labels("discriminator_", labels.tolist(), guesses.tolist())
        return lines

    def rebuilding(self, original: list[int]) -> Lines:
        """The labels are the original tokens; the prediction is the decoder's greedy reconstruction."""
        ids = self.batch.ids[self.batch.ids != self.tokenizer.pad_id]
        end = self.tokenizer.sep_id
        corrupted = [(self.token(x), YELLOW if x == self.tokenizer.mask_id else None) for x in ids[1:-1].tolist()]
        lines = {"tokens": self.tokens(original[1:-1]), "corrupted": corrupted}
        if self.source:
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


def render(lines: Lines, colour: bool) -> str:
    """Aligned columns, continued below when they pass the terminal's width."""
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
