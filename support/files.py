"""Writing files so that a kill or a full disk loses nothing, reading them back, and hashing them."""

import contextlib
import hashlib
import json
import os
import re
import shutil
import socket
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import filelock

from support.cli import UserError, first_line

Record = dict[str, Any]  # a JSON object
DRAFT = ".partial"  # within a folder that is being staged


@contextlib.contextmanager
def synced(path: Path, mode: str) -> Iterator[IO[bytes]]:
    """An open file, all of which is on the disk when the block ends."""
    with path.open(mode) as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` once it is whole and on the disk."""
    draft = path.with_name(f".{path.name}.{socket.gethostname()}-{os.getpid()}.tmp")
    try:
        with synced(draft, "wb") as file:
            yield file
        draft.replace(path)
    except (OSError, RuntimeError) as error:  # torch.save reports a full disk as a RuntimeError
        cause = getattr(error, "strerror", None) or getattr(error.__context__, "strerror", None) or first_line(error)
        raise UserError(f"could not write {path} ({cause}); what was saved before is untouched") from error
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def remove_drafts(folder: Path) -> None:
    """Clear away what a killed `replacing` left. The caller holds the folder's lock."""
    for draft in folder.glob(".*-[0-9]*.tmp"):
        draft.unlink()


@contextlib.contextmanager
def staging(folder: Path, own_files: Sequence[str], check: Callable[[], None]) -> Iterator[Path]:
    """A draft whose files replace those of `folder` that match `own_files`, if the block ends well.

    The first of those patterns says that the folder is whole. It goes first and comes last, so that a mixture never
    loads. `check` may refuse a folder that holds files, unless a killed command left them, which this one then mends.
    """
    draft = folder / DRAFT
    is_new = not folder.exists()
    make_folder(folder)
    with passing_lock(folder / f"{DRAFT}.lock", busy=f"{folder} is being written by another process"):
        is_half_moved = draft.exists() and not (folder / own_files[0]).exists()
        try:
            if any(folder.glob("[!.]*")) and not is_half_moved:
                check()
            draft.mkdir(exist_ok=True)
            for leftover in draft.iterdir():
                leftover.unlink()
            yield draft
        except BaseException:
            is_empty = not any(folder.glob("[!.]*"))
            if is_empty or not is_half_moved:  # or else the draft still marks the files as ours
                shutil.rmtree(folder if is_new and is_empty else draft, ignore_errors=True)
            raise
        for pattern in own_files:
            for path in folder.glob(pattern):
                path.unlink()
        for path in sorted(draft.iterdir(), key=lambda path: path.name == own_files[0]):
            path.replace(folder / path.name)
        draft.rmdir()


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode(errors="backslashreplace"))


def write_json(path: Path, value: object) -> None:
    write_text(path, json.dumps(value, indent=1, ensure_ascii=False, allow_nan=False) + "\n")


def read_json(path: Path, newest_format: int | None = None) -> Record:
    try:
        value = json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON ({error})") from None
    if not isinstance(value, dict):
        raise UserError(f"{path} does not hold a JSON object")
    if newest_format:
        check_format(value, newest_format, path)
    return value


def check_format(stored: object, newest: int, path: Path) -> None:
    if not isinstance(stored, dict) or not isinstance(stored.get("format"), int):
        raise UserError(f"{path} was not written by plainbert: it has no format number")
    if stored["format"] > newest:
        raise UserError(f"{path} has format {stored['format']}, newer than this version reads ({newest}): upgrade")


def make_folder(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
        if not os.access(path, os.W_OK):
            raise PermissionError(0, "Permission denied")
    except OSError as error:
        raise UserError(f"cannot write to {path} ({error.strerror}): choose another output folder") from None


def check_ours(path: Path, mark: str, flag: str) -> None:
    """Before an output is written: a file may be replaced only if it is empty, or has the `mark` of such an output."""
    if path.exists() and path.stat().st_size:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            if not re.search(mark, file.read(2**24)):
                raise UserError(f"{path} is no earlier output of this command: move it or choose another {flag}")


def lock(path: Path, busy: str | None = None) -> contextlib.AbstractContextManager[object]:
    """Take `path`, and hold it until the block ends or the process dies. Raises `busy` if it is held, or else waits."""
    try:
        return filelock.FileLock(path).acquire(blocking=not busy)
    except filelock.Timeout:
        raise UserError(busy) from None


@contextlib.contextmanager
def passing_lock(path: Path, busy: str) -> Iterator[None]:
    """As `lock`, in a folder that is to be shipped, so it leaves no file."""
    with lock(path, busy):
        try:
            yield
        finally:
            with contextlib.suppress(OSError):  # Windows refuses, and removes it by itself
                path.unlink()


def digest(*parts: object) -> str:
    """A short hash of files (given as paths) and JSON values."""
    state = hashlib.sha256()
    for part in parts:
        if isinstance(part, Path):
            with part.open("rb") as file:
                hashlib.file_digest(file, lambda: state)
        elif isinstance(part, list):  # the bytes of json.dumps, without holding them all
            state.update(b"[")
            for start in range(0, len(part), 1000):
                items = json.dumps(part[start : start + 1000], sort_keys=True)[1:-1]
                state.update(f", {items}".encode() if start else items.encode())
            state.update(b"]")
        else:
            state.update(json.dumps(part, sort_keys=True).encode())
    return state.hexdigest()[:16]
