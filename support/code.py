"""Hashes of the code that a result depends on, so that one from other code can be told from today's."""

import functools
from collections.abc import Iterable
from pathlib import Path

from support.files import digest

ROOT = Path(__file__).parents[1]
SHARED = ["model.py", "support/*.py", "support/corpus/*.py", "support/weights/*.py", "extras/encoders/*.py"]
STAGES = {
    "preparation": ["data.py"],
    "pretraining": [
        *("train.py", "objectives.py", "data.py", "extras/*.py", "extras/systems/*.py"),
        *("support/seams/task.py", "support/pretraining/*.py"),
    ],
    "fine-tuning": ["finetune.py", "extras/kinds/*.py", "support/seams/kind.py", "support/finetuning/*.py"],
    "probe": ["tools/probe/*.py"],
}


@functools.cache
def of_product(stage: str) -> str:
    return digest(*(path for pattern in SHARED + STAGES[stage] for path in sorted(ROOT.glob(pattern))))


def of(stage: str, users_files: Iterable[Path] = ()) -> str:
    return digest(of_product(stage), *users_files)
