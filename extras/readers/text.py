"""Reading a text file: compressed or not, with any line end, in UTF-8 or the encoding that its mark or a flag names."""

import bz2
import contextlib
import gzip
import io
import json
import lzma
import re
import shlex
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, Literal

from support.cli import UserError, first_line
from support.examples import SURROGATE


def open_zstd(path: Path, mode: Literal["rb"]) -> Any:
    """Imported here, so that a GPU machine's own Python reads every other file without the backport."""
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd
    return zstd.open(path, mode)


MAX_RECORD = 64 * 2**20  # characters in one JSON line or table row; plain text has no limit
MAX_DOCUMENT = 256 * 2**20  # characters in a file that is one JSON value
COMPRESSED: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open, ".zst": open_zstd}
UNPRINTED = re.compile("[\x01-\x08\x0e-\x19\ue000-\uf8ff]")  # a tenth of random bytes, in UTF-8 or UTF-16
BINARY_ADVICE = (
    f"unpack a zip or tar archive. If it is one compressed file, end its name in one of {', '.join(COMPRESSED)}. "
    "Save a workbook as CSV, and other documents as UTF-8 text with no NUL characters. "
    "If all your files are UTF-16 with no mark, add --encoding utf-16-le"
)
ENCODING_ADVICE = (
    "Convert this file, and put the result in its place: iconv -f cp1252 -t utf-8 {path} > NEW_FILE. "
    "cp1252 is what Windows uses for Western European languages; elsewhere it uses cp1250, cp1251, gbk, cp932 and "
    "others. For UTF-8 with stray bytes, use -c -f utf-8. --encoding holds for every file that the command reads, "
    "so it serves only if all were saved alike"
)


@contextlib.contextmanager
def open_text(path: Path, encoding: str | None, errors: str) -> Iterator[io.TextIOWrapper]:
    """The name's ending says how it is compressed. A byte-order mark overrules `encoding`."""
    with unpacked(path) as raw:
        marked = json.detect_encoding(raw.read(4))
    with unpacked(path) as raw:
        yield io.TextIOWrapper(raw, encoding if encoding and marked == "utf-8" else marked, errors)


@contextlib.contextmanager
def unpacked(path: Path) -> Iterator[BinaryIO]:
    with COMPRESSED.get(path.suffix.lower(), open)(path, "rb") as raw:
        try:
            yield raw
        except (UserError, MemoryError):
            raise
        except Exception as error:  # each format's library has its own
            raise UserError(f"{path} is damaged or cut off, and cannot be read ({first_line(error)})") from None


def is_binary(path: Path, encoding: str | None = None) -> bool:
    """So that a folder's pictures and archives are passed over."""
    with open_text(path, encoding, errors="replace") as file:
        start = file.read(4096)
    unprinted = len(UNPRINTED.findall(start)) + (start.count("\ufffd") if "32" in file.encoding else 0)
    return start.startswith(("%PDF-", "PK\3\4")) or "\0" in start or unprinted > 2 + len(start) / 20


def read_pieces(path: Path, encoding: str | None, size: int = 2**20) -> Iterator[tuple[int, str]]:
    """Line numbers and lines, ending in \\n where the file's do. A line longer than `size` comes in pieces."""
    number = 1
    with open_text(path, encoding, errors="surrogateescape") as file:  # so that the error can name its line
        while piece := file.readline(size):
            if not piece.isascii() and SURROGATE.search(piece):
                advice = ENCODING_ADVICE.format(path=shlex.quote(str(path)))
                raise UserError(f"{path}, line {number}: not valid {file.encoding}. {advice}")
            yield number, piece.lstrip("\ufeff").removesuffix("\x1a")  # marks left by joining files, and by DOS
            number += piece.endswith("\n")


def read_lines(path: Path, encoding: str | None = None) -> Iterator[tuple[int, str]]:
    """Line numbers and whole lines."""
    if is_binary(path, encoding):
        raise UserError(f"{path} is not a text file: {BINARY_ADVICE}")
    for number, line in read_pieces(path, encoding, MAX_RECORD + 1):
        if len(line) > MAX_RECORD:
            raise UserError(f"{path}, line {number}: a record may hold {MAX_RECORD:,} characters; split this one")
        yield number, line


def read_text(path: Path, encoding: str | None) -> str:
    """Of a file that is one JSON value."""
    text = io.StringIO()
    for _, piece in read_pieces(path, encoding):
        text.write(piece)
        if text.tell() > MAX_DOCUMENT:
            raise UserError(f"{path} is one JSON value of over {MAX_DOCUMENT:,} characters: save it as JSON Lines")
    return text.getvalue()
