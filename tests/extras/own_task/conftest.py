from pathlib import Path

import pytest
from helpers import words

import finetune
from support import checkpoint, cli


@pytest.fixture
def read(checkpoints):
    """The job that some files make. With `name`, the `content` is both train and dev."""

    def read(content=None, flags="", name="train.csv", data="."):
        for path in [name, name.replace("train", "dev")] if content is not None else []:
            Path(path).write_bytes(content if isinstance(content, bytes) else content.encode())
        flags = cli.parse(finetune.Settings, "", words("--task custom --ckpt a --data", data, flags))
        source = checkpoint.read(checkpoints["mlm"])
        return finetune.read_jobs(flags, source)[0]

    return read
