"""Reading text files as people save them: gzip, byte-order marks, UTF-16, any line end. Every reader starts here."""

import codecs
import contextlib
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

from support.cli import UserError

MAX_RECORD = 64 * 2**20  # characters in one JSON line or table row; plain text has no limit
SURROGATE = re.compile("[\ud800-\udfff]")
NOT_TEXT = (b"%PDF-", b"PK\x03\x04", b"BZh9", b"\x28\xb5\x2f\xfd", b"\x89PNG", b"\xff\xd8\xff")
BINARY_ADVICE = "unpack it, or save it as UTF-8 with no NUL characters. UTF-16 with no mark needs --encoding utf-16-le"

# Undecodable bytes become a surrogate, which no valid text holds, so that the error can name their line.
codecs.register_error("plainbert-mark", lambda error: ("\udcff", cast(UnicodeDecodeError, error).end))


@contextlib.contextmanager
def open_bytes(path: Path) -> Iterator[Any]:
    try:
        with path.open("rb") as file:
            yield gzip.open(file) if file.peek(2).startswith(b"\x1f\x8b") else file
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise UserError(f"{path} is a damaged or cut-off gzip file ({error})") from None


def encoding_of(path: Path, named: str | None) -> str:
    """--encoding is for the files that are not Unicode, so that one flag serves a folder that mixes both."""
    with open_bytes(path) as file:
        unicode = json.detect_encoding(file.peek(4))
        if unicode != "utf-8" or not named:
            return unicode
        with contextlib.suppress(UnicodeDecodeError):
            if not all(map(str.isascii, codecs.iterdecode(iter(lambda: file.read(2**20), b""), unicode))):
                return unicode
    return named


def is_binary(path: Path, encoding: str | None = None) -> bool:
    with open_bytes(path) as file:
        start = file.read(4096)
    text = start.decode(encoding_of(path, encoding), errors="replace")
    junk = re.findall("[\x01-\x08\x0e-\x19]", text)
    if b"\0" in start:  # any bytes read as something in UTF-16
        junk += re.findall("[\ue000-\uf8ff\ufffd]", text)
    return start.startswith(NOT_TEXT) or "\0" in text or len(junk) > 2 + len(text) / 50


def read_pieces(path: Path, encoding: str | None, size: int = 2**20) -> Iterator[tuple[int, str]]:
    """Line numbers and lines, ending in \\n where the file's do. A line longer than `size` comes in pieces."""
    encoding = encoding_of(path, encoding)
    number = 1
    with open_bytes(path) as raw, io.TextIOWrapper(raw, encoding, errors="plainbert-mark") as file:
        while piece := file.readline(size):
            if not piece.isascii() and SURROGATE.search(piece):
                advice = "Save it as UTF-8, or name its encoding, as in --encoding cp1252"
                raise UserError(f"{path}, line {number}: not valid {encoding}. {advice}")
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
    return "".join(piece for _, piece in read_pieces(path, encoding))


def parse_json(text: str, path: Path, first_line: int = 1) -> Any:
    try:
        return json.loads(text.rstrip(), strict=False)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise UserError(f"{path}, line {line}: invalid or cut-off JSON ({error.msg})") from None
