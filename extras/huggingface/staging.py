"""Replacing the model in a folder, so that the folder holds the whole old model or the whole new one at every moment.

The new files are written into a draft inside the folder. A twin of the folder is made of hard links, the draft's files
are moved into place there, and the two folders change places in one step. Only Linux can do that, and not with a mount
point or the working folder. Elsewhere the files are moved in the folder itself, which lacks its config.json meanwhile.
"""

import contextlib
import ctypes
import os
import shutil
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from support import files

DRAFT = ".partial-export-"  # and the number of the process that writes it
AT_FDCWD = -100  # both from Linux's headers
RENAME_EXCHANGE = 2


def holds_files(folder: Path) -> bool:
    """Beside what an interrupted export left."""
    return folder.is_dir() and any(not path.name.startswith(DRAFT) for path in folder.iterdir())


@contextlib.contextmanager
def staging(folder: Path, outdated: Sequence[str]) -> Iterator[Path]:
    """A draft whose files enter `folder` if the block ends well. Files that match an `outdated` pattern then go."""
    is_new = not folder.exists()
    files.make_folder(folder)
    for abandoned in folder.glob(f"{DRAFT}*"):
        shutil.rmtree(abandoned)
    draft = folder / f"{DRAFT}{os.getpid()}"
    draft.mkdir()
    try:
        yield draft
    except BaseException:
        shutil.rmtree(folder if is_new else draft, ignore_errors=True)
        raise
    if not exchange_with_twin(folder.resolve(), draft.name, outdated):
        move_up(draft, outdated)


def move_up(draft: Path, outdated: Sequence[str]) -> None:
    """config.json goes first and comes last, so that a mixture of two models never loads."""
    folder = draft.parent
    (folder / "config.json").unlink(missing_ok=True)
    for path in {path for pattern in outdated for path in folder.glob(pattern)}:
        path.unlink()
    for path in sorted(draft.iterdir(), key=lambda path: path.name == "config.json"):
        path.replace(folder / path.name)
    draft.rmdir()


def exchange_with_twin(folder: Path, draft_name: str, outdated: Sequence[str]) -> bool:
    """Whether it could be done. If not, nothing has changed."""
    if sys.platform != "linux" or Path.cwd().is_relative_to(folder):
        return False
    twin = folder.with_name(f".{folder.name}.partial-export")
    try:
        shutil.rmtree(twin, ignore_errors=True)
        shutil.copytree(folder, twin, symlinks=True, copy_function=os.link)
        move_up(twin / draft_name, outdated)
        return ctypes.CDLL(None).renameat2(AT_FDCWD, bytes(twin), AT_FDCWD, bytes(folder), RENAME_EXCHANGE) == 0
    except (OSError, AttributeError):  # a C library may lack the call
        return False
    finally:
        shutil.rmtree(twin, ignore_errors=True)
