"""Counting one head's held-out predictions, over micro-batches and ranks."""

from typing import Any

import torch
from torch import Tensor

from objectives import loss_sum, predict
from support.runtime import Runtime


class Tally:
    def __init__(self, classes: int) -> None:
        """`classes` is 0 for the whole vocabulary, whose ids are counted as one."""
        self.classes = classes
        self.loss = torch.zeros((), dtype=torch.float64)
        self.hits, self.counts = torch.zeros(2, classes or 1, dtype=torch.int64)

    def add(self, logits: Tensor, labels: Tensor) -> None:
        self.loss += loss_sum(logits, labels).cpu()
        for total, found in ((self.counts, labels), (self.hits, labels[predict(logits) == labels])):
            total += found.cpu().bincount(minlength=self.classes) if self.classes else len(found)

    def figures(self, runtime: Runtime) -> dict[str, Any]:
        """Call on every rank."""
        loss, hits, counts = map(runtime.sum, (self.loss, self.hits, self.counts))
        scored = counts.sum().clamp(min=1)
        figures: dict[str, Any] = {"loss": float(loss / scored), "accuracy": float(hits.sum() / scored)}
        if self.classes:
            figures["recall"] = [float(hit / count) if count else None for hit, count in zip(hits, counts, strict=True)]
            figures["prior_loss"] = float(torch.special.entr(counts / scored).sum())  # of a model blind to its input
        return figures
