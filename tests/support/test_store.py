import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from helpers import CLEAN, JOINED, ROOT, patterned_text, pieces, refused, run, words

import data
from support.cli import UserError


def test_nothing_is_overwritten_unasked(prepare, corpus):
    prepare(a_txt=CLEAN)
    assert "--overwrite" in refused(data.main, "a.txt --out out --tokenizer", corpus)
    with pytest.raises(UserError, match="no text"):
        prepare(a_txt="")
    assert pieces(data.Corpus("out")) == [JOINED]

    Path("mine").mkdir()
    Path("mine/meta.json").write_text("mine")
    assert "not a corpus" in refused(data.main, "a.txt --out mine --overwrite --tokenizer", corpus)
    assert [path.read_text() for path in Path("mine").iterdir()] == ["mine"]


def test_a_killed_preparation_is_refused_and_can_be_repeated(corpus):
    Path("a.txt").write_text(patterned_text(random.Random(0), 20_000))
    process = subprocess.Popen([sys.executable, *words(ROOT / "data.py", "a.txt --out out --tokenizer", corpus)])
    while not Path("out/.partial/tokens.bin").exists():
        assert process.poll() is None
        time.sleep(0.002)
    process.send_signal(signal.SIGKILL)
    process.wait()
    with pytest.raises(UserError, match="did not finish"):
        data.Corpus("out")
    run(data.main, "a.txt --out out --tokenizer", corpus)
    assert pieces(data.Corpus("out")) == [Path("a.txt").read_text()]


def test_a_damaged_or_newer_corpus_is_named(prepare):
    prepare(a_txt=CLEAN)
    os.truncate("out/tokens.bin", 4)
    with pytest.raises(UserError, match="tokens.bin is truncated"):
        data.Corpus("out")
    Path("out/meta.json").write_text('{"format": 99}')
    with pytest.raises(UserError, match="format 99, newer"):
        data.Corpus("out")
