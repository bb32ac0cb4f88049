import bz2
import gzip
import lzma
import os
import random
import shutil
import unicodedata
from pathlib import Path

import pyarrow
import pytest
from helpers import CLEAN, JOINED, ROOT, pieces, python

import data
from extras.readers import text
from support.cli import UserError


@pytest.mark.parametrize(
    "content",
    [pytest.param(CLEAN.encode(name), id=name) for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")]
    + [
        pytest.param(CLEAN.replace("\n", "\r\n"), id="crlf"),
        pytest.param(CLEAN.replace("\n", "\r"), id="cr"),
        pytest.param(unicodedata.normalize("NFD", CLEAN), id="decomposed"),
        pytest.param("\n\n" + CLEAN.replace("\n", " \n\n\n"), id="blank lines"),
        pytest.param(CLEAN.rstrip(), id="no final newline"),
        pytest.param(CLEAN.replace("\nHe", "\n\ufeffHe") + "\x1a", id="concatenated"),
    ],
)
def test_saved_forms_give_the_clean_tokens(prepare, content):
    assert pieces(prepare(a_txt=content)) == [JOINED]


PACKERS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda raw: pyarrow.compress(raw, "zstd", asbytes=True),
}


@pytest.mark.parametrize("suffix", PACKERS)
def test_compressed_files_are_read_to_their_end_or_refused(prepare, suffix):
    packed = PACKERS[suffix](b'{"text": "One."}\n') + PACKERS[suffix](b'{"text": "Two."}\n')
    assert pieces(prepare(**{f"a_jsonl_{suffix}": packed})) == ["One.", "Two."]
    with pytest.raises(UserError, match="damaged or cut off"):
        prepare(**{f"a_jsonl_{suffix}": packed[:-6]})


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar"])
def test_an_archive_is_refused_whole_or_cut_off_and_counted_in_a_folder(prepare, kind, capsys):
    Path("books").mkdir()
    for name in "ab":
        Path(f"books/{name}.txt").write_text(CLEAN)
    archive = Path(shutil.make_archive("packed", kind, "books"))
    Path(f"cut{''.join(archive.suffixes)}").write_bytes(archive.read_bytes()[:150])
    for path in Path().glob(f"*{archive.suffix}"):
        with pytest.raises(UserError, match="unpack a zip or tar archive|damaged or cut off"):
            prepare(path)
    shutil.move(archive, "books")
    assert pieces(prepare("books")) == [JOINED] * 2
    assert "1 file(s) or folder(s) that are hidden or not text, left out" in capsys.readouterr().out


def test_a_compressed_file_is_told_what_to_be_called(prepare):
    with pytest.raises(UserError, match=r"end its name in one of \.gz"):
        prepare(a_txt=gzip.compress(CLEAN.encode()))


def test_a_stray_byte_in_utf_8_is_refused_by_line(prepare):
    with pytest.raises(UserError, match="line 5.*stray bytes"):
        prepare(a_txt=CLEAN.encode() + b"It\x92s late.")


def test_the_locale_changes_nothing(corpus):
    Path("a.txt").write_bytes(CLEAN.encode())
    plain = {**os.environ, "LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert python(ROOT / "data.py", "a.txt --tokenizer", corpus, env=plain).returncode == 0
    assert pieces(data.Corpus("corpora/a")) == [JOINED]


def test_latin_1_is_refused_by_line_until_it_is_named_and_a_mark_overrules_that(prepare):
    with pytest.raises(UserError, match=r"a\.txt, line 2.*--encoding"):
        prepare(a_txt=("Yes.\n" + CLEAN).encode("latin-1"))
    files = {"a_txt": CLEAN.encode("latin-1"), "b_txt": CLEAN.encode("utf-8-sig"), "c_txt": CLEAN.encode("utf-16")}
    assert pieces(prepare("--encoding latin-1", **files)) == [JOINED] * 3


def test_utf_16_that_cannot_be_told_is_refused_until_it_is_named(prepare):
    content = f"\u201c{CLEAN}".encode("utf-16-le")
    with pytest.raises(UserError, match="--encoding utf-16-le"):
        prepare(a_txt=content)
    assert pieces(prepare("--encoding utf-16-le", a_txt=content)) == [f"\u201c{JOINED}"]


@pytest.mark.parametrize("start", [b"\0\0\0\x18ftyp", b"\0\x01", b"\x0a\0", b"\x0a\0\0\0"])
def test_binary_files_that_start_like_utf_16_or_32_are_not_text(start):
    Path("file").write_bytes(start + random.Random(0).randbytes(5000))
    assert text.is_binary(Path("file"))
