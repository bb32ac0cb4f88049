"""Decoding text files as people save them: gzip, byte-order marks, UTF-16, any line end. Every reader starts here."""

import codecs
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, cast

from support.cli import UserError

MAX_RECORD = 64 * 2**20  # characters in one JSON line or table row; plain text has no limit
SURROGATE = re.compile("[\ud800-\udfff]")
BYTE_ORDER_MARKS = {  # UTF-32's start with UTF-16's, so they come first
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
DAMAGED_GZIP = (EOFError, gzip.BadGzipFile, zlib.error)

# Undecodable bytes become a surrogate, which no valid text holds, so that the error can name their line.
codecs.register_error("plainbert-mark", lambda error: ("\udcff", cast(UnicodeDecodeError, error).end))


def open_bytes(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        zipped = file.read(2) == b"\x1f\x8b"
    return cast(IO[bytes], gzip.open(path)) if zipped else path.open("rb")


def first_bytes(path: Path) -> bytes:
    try:
        with open_bytes(path) as file:
            return file.read(4096)
    except DAMAGED_GZIP as error:
        raise UserError(f"{path} is a damaged or cut-off gzip file ({error})") from None


def evident_encoding(start: bytes) -> str | None:
    for mark, name in BYTE_ORDER_MARKS.items():
        if start.startswith(mark):
            return name
    even, odd = start[0::2].count(0), start[1::2].count(0)
    if max(even, odd) > len(start) / 4 and min(even, odd) <= len(start) / 50:  # UTF-16 without its mark
        return "utf-16-be" if even > odd else "utf-16-le"
    return None


def is_binary(path: Path, encoding: str | None = None) -> bool:
    start = first_bytes(path)
    if start.startswith((b"%PDF-", b"PK\x03\x04", b"BZh9", b"\x28\xb5\x2f\xfd", b"\x89PNG", b"\xff\xd8\xff")):
        return True
    text = start.decode(evident_encoding(start) or encoding or "utf-8", errors="replace")
    return "\0" in text or len(re.findall("[\x01-\x08\x0e-\x19]", text)) > 2 + len(text) / 50


def is_utf8_beyond_ascii(path: Path) -> bool:
    decoder, beyond = codecs.getincrementaldecoder("utf-8")(), False
    with open_bytes(path) as file:
        try:
            while block := file.read(1 << 20):
                beyond |= not decoder.decode(block).isascii()
        except UnicodeDecodeError:
            return False
    return beyond


def read_pieces(path: Path, encoding: str | None, size: int) -> Iterator[tuple[int, str]]:
    """Line numbers and lines, ending in \\n where the file's do. A line longer than `size` comes in pieces.

    `encoding` is for files that are not evidently Unicode, so one flag serves a folder that mixes both.
    """
    try:
        name = evident_encoding(first_bytes(path))
        name = name or (encoding if encoding and not is_utf8_beyond_ascii(path) else "utf-8")
        with io.TextIOWrapper(open_bytes(path), name, errors="plainbert-mark") as file:
            number = 1
            while piece := file.readline(size):
                if not piece.isascii():
                    if SURROGATE.search(piece):
                        raise UserError(
                            f"{path}, line {number}: not valid {name}. Save it as UTF-8, "
                            "or name its encoding, as in --encoding cp1252"
                        )
                    piece = piece.lstrip("\ufeff")  # on any line, since files get concatenated
                yield number, piece.removesuffix("\x1a")  # the end-of-file mark of DOS tools
                number += piece.endswith("\n")
    except DAMAGED_GZIP as error:
        raise UserError(f"{path} is a damaged or cut-off gzip file ({error})") from None


def read_lines(path: Path, encoding: str | None = None) -> Iterator[tuple[int, str]]:
    """Line numbers and whole lines."""
    if is_binary(path, encoding):
        raise UserError(f"{path} is not a text file: unpack it, or save it as UTF-8 text or CSV")
    for number, line in read_pieces(path, encoding, MAX_RECORD + 1):
        if len(line) > MAX_RECORD:
            raise UserError(f"{path}, line {number}: a record may hold {MAX_RECORD:,} characters; split this one")
        yield number, line


def parse_json(text: str, path: Path, first_line: int = 1) -> Any:
    try:
        return json.loads(text.rstrip(), strict=False)
    except json.JSONDecodeError as error:
        raise UserError(
            f"{path}, line {first_line + error.lineno - 1}: invalid or cut-off JSON ({error.msg})"
        ) from None


def read_json_text(path: Path, encoding: str | None = None) -> Any:
    return parse_json("".join(piece for _, piece in read_pieces(path, encoding, 2**20)), path)
