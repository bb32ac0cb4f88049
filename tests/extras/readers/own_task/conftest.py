from pathlib import Path

import pytest
from helpers import words

from extras import checkpoints as models
from extras.finetuning import command as fine_tuning
from support import cli


@pytest.fixture
def read(checkpoints):
    """The job that some files make. With `name`, the `content` is both train and dev."""

    def read(content=None, flags="", name="train.csv", data="."):
        for path in [name, name.replace("train", "dev")] if content is not None else []:
            Path(path).write_bytes(content if isinstance(content, bytes) else content.encode())
        flags = cli.parse(fine_tuning.Settings, "", words("--task custom --ckpt a --data", data, flags))
        source = models.read(checkpoints["mlm"])
        return fine_tuning.read_jobs(flags, source)[0]

    return read
