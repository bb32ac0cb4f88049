"""Copy GLUE and SQuAD from the Hub into a folder, for machines with no network: python -m tools.download benchmarks"""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from finetune import TASKS
from support import benchmarks, cli, files

__all__ = ["main"]


@dataclass(frozen=True)
class Settings:
    folder: str = cli.option(cli.REQUIRED, "to give to finetune.py as --data", cli.path, positional=True)
    tasks: tuple[str, ...] = cli.option(tuple(TASKS), "which to fetch", tuple(TASKS), nargs="+")


def main(argv: Sequence[str] | None = None) -> None:
    settings = Settings(**cli.parse(Settings, __doc__, argv))
    for task in settings.tasks:
        cached = benchmarks.download(task, "Run this on a machine that reaches it, and copy the folder")
        folder = Path(settings.folder, task)
        files.make_folder(folder)
        for source in sorted(cached.glob("*.parquet")):
            if not (folder / source.name).exists():
                with source.open("rb") as original, files.replacing(folder / source.name) as copy:
                    shutil.copyfileobj(original, copy)
        print(f"{task}: {folder}")
    print(f"fine-tune with --data {settings.folder}")


if __name__ == "__main__":
    cli.run(main)
