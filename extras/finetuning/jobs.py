"""A job beyond the paper. Its examples may lack labels, and may have a text that is in training too."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import finetune
from extras.finetuning.settings import Settings
from extras.readers.splits import Paths
from finetune import GLUE, Examples
from support.cli import Flags
from support.examples import sameness
from support.results import ALL_ROWS


@dataclass(frozen=True)
class Job(finetune.Job):
    settings: Settings
    paths: Paths
    files: object  # the reader of those paths, which also gives their rows back for the predictions
    left_out: dict[str, int]  # training rows, by the reason
    variant: Flags = field(default_factory=dict)  # what no flag sets, but changes the result
    trained_on: Examples = ()  # with --eval-only, the training set that lies beside the scored ones

    @property
    def is_papers(self) -> bool:
        """Whether it gets the paper's learning rate and stopping rule."""
        return self.task.name != "custom" and self.ckpt.defaults.is_papers

    @property
    def lrs(self) -> list[float]:
        """The learning rates to choose among."""
        return sorted(set(self.flags.get("lr", [self.settings.lr])))

    @cached_property
    def seen(self) -> dict[str, set[str]]:
        """By scored split, the ids of the labelled examples whose text is in training. GLUE is scored as published."""
        train = self.examples.get("train", self.trained_on)
        if self.task.name in GLUE or self.settings.folds or not train:  # no fold trains on a text that it scores
            return {}
        texts = set(map(sameness, train))
        return {
            split: {one.id for one in self.examples[split] if one.label is not None and sameness(one) in texts}
            for split in finetune.scored_splits(self)
        }

    def labelled(self, split: str) -> list[int]:
        """The numbers of those examples."""
        return [number for number, one in enumerate(self.examples[split]) if one.label is not None]

    def unseen(self, split: str) -> list[int]:
        """The numbers of the labelled examples whose text is new, over which the score that leads is taken."""
        seen = self.seen.get(split, ())
        return [number for number in self.labelled(split) if self.examples[split][number].id not in seen]


def scores_of(job: Job, split: str, predictions: Sequence[Any]) -> dict[str, float]:
    """The task's metrics over the new texts; and over all the labelled examples, if those are more."""
    scores: dict[str, float] = {}
    subsets = {"": job.unseen(split), ALL_ROWS: job.labelled(split) if job.seen.get(split) else []}
    for ending, numbers in subsets.items():
        if numbers:
            examples = [job.examples[split][number] for number in numbers]
            found = finetune.scores_of(job, examples, [predictions[number] for number in numbers])
            scores |= {metric + ending: score for metric, score in found.items()}
    return scores
