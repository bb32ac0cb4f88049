"""The folder of a prepared corpus: replaced all at once, checked when opened, and holding cached row indexes."""

import contextlib
import re
import shutil
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from support.cli import UserError, note
from support.files import lock, make_folder, read_json, replacing

FORMAT = 1
ARRAYS = ("tokens.bin", "sentences.bin", "documents.bin")
PROGRESS = "progress.json"  # in a draft that is worth keeping
OWN_FILE = re.compile(r"(tokens|sentences|documents)\.bin|(meta|tokenizer)\.json|rows-.*\.npy")


@contextlib.contextmanager
def staging(out: Path, overwrite: bool) -> Iterator[Path]:
    """A folder whose files become the corpus `out` if the block ends well. meta.json, moved last, says "whole"."""
    draft = out / ".partial"
    is_new = not out.exists()
    make_folder(out)
    present = [path for path in out.iterdir() if not path.name.startswith(".")]
    is_corpus = (out / "meta.json").exists() and (out / "tokens.bin").exists()
    if present and not (is_corpus or draft.exists()):
        raise UserError(f"{out} holds other files and is not a corpus: choose another --out")
    if is_corpus and not overwrite:
        raise UserError(f"{out} is a corpus already: choose another --out, or add --overwrite to replace it")
    with lock(out / ".lock", busy=f"{out} is being prepared by another process"):
        draft.mkdir(exist_ok=True)
        try:
            yield draft
        except BaseException:
            if (draft / PROGRESS).exists():
                note(f"the finished parts are kept in {draft}, and the same command goes on from them")
            elif is_new or is_corpus or not present:  # otherwise the draft marks leftovers as ours
                shutil.rmtree(out if is_new else draft, ignore_errors=True)
            raise
        (draft / PROGRESS).unlink(missing_ok=True)
        for path in sorted(present, key=lambda path: path.name != "meta.json"):
            if OWN_FILE.fullmatch(path.name):
                path.unlink()
        for path in sorted(draft.iterdir(), key=lambda path: path.name == "meta.json"):
            path.replace(out / path.name)
        draft.rmdir()


def read_meta(folder: Path) -> dict[str, Any]:
    if not folder.exists():
        raise UserError(f"no corpus at {folder}: prepare one with python data.py TEXT --out {folder}")
    if not (folder / "meta.json").exists():
        if (folder / ".partial").exists():
            raise UserError(f"the preparation of {folder} did not finish: run data.py again")
        raise UserError(f"{folder} is not a prepared corpus: run python data.py {folder} --out corpora/NAME first")
    return read_json(folder / "meta.json", FORMAT)


def mapped(path: Path, dtype: str, length: int) -> np.ndarray:
    if path.stat().st_size != length * np.dtype(dtype).itemsize:
        raise UserError(f"{path} is truncated or belongs to another corpus: copy or prepare the corpus again")
    return np.asarray(np.memmap(path, dtype, mode="r"))


def cached_rows(path: Path, rows: Iterable[tuple[int, int]]) -> np.ndarray:
    """`rows` as an array (rows, 2), which is read from `path` without running them if they were stored before."""
    with contextlib.suppress(OSError, ValueError, EOFError):
        return np.asarray(np.load(path, mmap_mode="r"))
    index = np.fromiter(chain.from_iterable(rows), np.int64).reshape(-1, 2)
    try:
        with replacing(path) as file:
            np.save(file, index)
    except UserError:
        note(f"{path.parent} cannot be written to, so its row index is built at each launch")
        return index
    return np.asarray(np.load(path, mmap_mode="r"))
