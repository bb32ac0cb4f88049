"""Adding up held-out figures, over micro-batches and ranks."""

from typing import Any

import torch
from torch import Tensor

from objectives import loss_sum, predict
from support.runtime import Runtime
from support.seams.task import Outputs


class Tally:
    """The task's loss, with the accuracy of each head and the recall of each class."""

    def __init__(self, heads: dict[str, tuple[str, ...]]) -> None:
        self.loss = torch.zeros(())
        self.rows = 0
        self.heads = [HeadTally(prefix, len(classes)) for prefix, classes in heads.items()]

    def add(self, loss: Tensor, outputs: Outputs, rows: int) -> None:
        self.loss += loss.cpu()
        self.rows += rows
        for head, (logits, labels) in zip(self.heads, outputs, strict=True):
            head.add(logits, labels)

    def figures(self, runtime: Runtime) -> dict[str, Any]:
        """Call on every rank."""
        figures = {"val_loss": float(runtime.sum(self.loss))}
        for head in self.heads:
            figures |= {f"val_{head.prefix}{name}": value for name, value in head.figures(runtime).items()}
        return figures | {"val_rows": int(runtime.sum(torch.tensor(self.rows)))}


class HeadTally:
    def __init__(self, prefix: str, classes: int) -> None:
        """`classes` is 0 for the whole vocabulary, whose ids are counted as one."""
        self.prefix = prefix
        self.classes = classes
        self.loss = torch.zeros((), dtype=torch.float64)
        self.hits, self.counts = torch.zeros(2, classes or 1, dtype=torch.int64)

    def add(self, logits: Tensor, labels: Tensor) -> None:
        if self.prefix:  # a second head also reports its own, unweighted loss
            self.loss += loss_sum(logits, labels).cpu()
        self.counts += self.count(labels)
        self.hits += self.count(labels[predict(logits) == labels])

    def count(self, labels: Tensor) -> Tensor | int:
        return labels.cpu().bincount(minlength=self.classes) if self.classes else len(labels)

    def figures(self, runtime: Runtime) -> dict[str, Any]:
        loss, hits, counts = map(runtime.sum, (self.loss, self.hits, self.counts))
        scored = counts.sum().clamp(min=1)
        figures: dict[str, Any] = {"accuracy": float(hits.sum() / scored)}
        if self.prefix:
            figures["loss"] = float(loss / scored)
        if self.classes:
            figures["recall"] = [float(hit / count) if count else None for hit, count in zip(hits, counts, strict=True)]
            figures["prior_loss"] = float(torch.special.entr(counts / scored).sum())  # of a model blind to its input
        return figures
