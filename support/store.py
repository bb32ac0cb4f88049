"""The folder of a prepared corpus: put in place at once, and checked when it is opened."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from tqdm import tqdm

from support import files
from support.cli import Flags, UserError, note
from support.sentences import Encoded
from support.sources import Source

FORMAT = 1
OWN_FILES = [
    "meta.json",
    "tokenizer.json",
    "tokens.bin",
    "sentences.bin",
    "documents.bin",
    "rows-*.npy",
    "counts-*.npy",
]


def staging(out: Path, overwrite: bool) -> contextlib.AbstractContextManager[Path]:
    """A folder whose files become the corpus `out` if the block ends well."""

    def check() -> None:
        if not ((out / "meta.json").exists() and (out / "tokens.bin").exists()):
            raise UserError(f"{out} holds other files and is not a corpus: choose another --out")
        if not overwrite:
            raise UserError(f"{out} is a corpus already: use it as it is, choose another --out, or add --overwrite")

    return files.staging(out, OWN_FILES, check)


def origin_of(settings: Flags, sources: Sequence[Source]) -> str:
    """A hash of data.py's flags and the user's files, by which a study knows that a corpus is still of that text."""
    names = [Path(name).as_posix() for name in settings["sources"]]
    flags = settings | {"sources": names, "out": "", "overwrite": False}
    return files.digest(flags, *(Path(source.name) for source in sources if Path(source.name).is_file()))


def with_progress(batches: Iterable[Encoded], sources: Sequence[Source]) -> Iterator[Encoded]:
    sizes = [source.size for source in sources]
    characters = None if None in sizes else sum(filter(None, sizes))
    with tqdm(total=characters, desc="tokenizing", unit="B", unit_scale=True, leave=False, disable=None) as bar:
        for batch in batches:
            yield batch
            bar.update(batch.characters)


# Opening a corpus.


def read_meta(folder: Path) -> files.Record:
    if not folder.exists():
        raise UserError(f"no corpus at {folder}: prepare one with python data.py TEXT --out {folder}")
    if not (folder / "meta.json").exists():
        if (folder / files.DRAFT).exists():
            raise UserError(f"the preparation of {folder} did not finish: run data.py again")
        raise UserError(f"{folder} is not a prepared corpus: run python data.py {folder} --out corpora/NAME first")
    return files.read_json(folder / "meta.json", FORMAT)


def mapped(path: Path, dtype: str, length: int) -> np.ndarray:
    if path.stat().st_size != length * np.dtype(dtype).itemsize:
        raise UserError(f"{path} is truncated or belongs to another corpus: copy or prepare the corpus again")
    return np.asarray(np.memmap(path, dtype, mode="r"))


def cached(path: Path, compute: Callable[[], ArrayLike]) -> np.ndarray:
    """An array that takes a pass over the corpus. It is read from `path` if it was stored before."""
    with contextlib.suppress(OSError, ValueError, EOFError):
        return np.asarray(np.load(path, mmap_mode="r"))
    index = compute()
    try:
        with files.replacing(path) as file:
            np.save(file, index)
    except UserError:
        note(f"{path.parent} cannot be written to, so its index of sequences and counts is built at each launch")
        return np.asarray(index)
    return np.asarray(np.load(path, mmap_mode="r"))
