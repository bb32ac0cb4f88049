import random
import re
import subprocess
import sys
import time
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from helpers import CLEAN, JOINED, ROOT, patterned_text, pieces, words
from hypothesis import given
from hypothesis import strategies as st

import data
from support import sentences, sources

# Text.


def test_sentences_and_tokens(prepare, capsys):
    corpus = prepare(a_txt=CLEAN)
    assert pieces(corpus, corpus.sentences) == [
        "Mr. Dupr\u00e9 went to the caf\u00e9.",
        " It was shut!",
        " He went home.",
    ]
    assert corpus.tokens.tolist() == corpus.tokenizer.encode([JOINED])[0]
    printed = capsys.readouterr().out
    assert "1 documents, 3 sentences" in printed and "--tokenizer train" in printed and f"<s>{JOINED}</s>" in printed


def test_the_shortcut_agrees_with_punkt():
    english = " ".join(filter(None, sources.sample())).split()
    splitter = sentences.Splitter(english)
    stops = [(word[:-1], following) for word, following in pairwise(english) if word.endswith(".")]
    verdicts = [splitter.ends_sentence(*stop) for stop in stops]
    assert verdicts == [splitter.punkt.text_contains_sentbreak(". ".join(stop)) for stop in stops]
    assert 0 < verdicts.count(False) < 0.2 * len(stops)


def memory_of(pid):
    """The peaks in bytes of a process and all below it, by process. Each program's peak starts afresh."""
    try:
        peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
        children = " ".join(path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/children")).split()
    except OSError:
        return {}
    found = {pid: 1024 * int(peak[1])} if peak else {}
    for child in children:
        found |= memory_of(child)
    return found


def peak_memory(*arguments):
    process = subprocess.Popen([sys.executable, *words(*arguments)])
    peaks = {}
    while process.poll() is None:
        peaks |= memory_of(process.pid)
        time.sleep(0.02)
    assert process.returncode == 0
    return sum(peaks.values())


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_50_mb_line_and_2_mb_without_a_space_lose_nothing_in_bounded_memory(corpus):
    no_space = "caf\u00e9." * 400_000
    block = patterned_text(random.Random(0), 300_000)
    line = f"{block} " * 5 + f"<mask> {no_space}"
    peaks = []
    for name, content in {"short": f"{block} {no_space}", "long": line}.items():
        Path(name).write_text(content)
        peaks.append(peak_memory(ROOT / "data.py", name, "--tokenizer", corpus))
    prepared = data.Corpus("corpora/long")
    assert len(line) > 45e6 and peaks[1] - peaks[0] < 25e6  # holding the added text would take 38 MB
    assert prepared.tokens.min() > 4  # worker processes keep <mask> as text too
    is_whole = "".join(pieces(prepared, [*prepared.sentences[:-1:1000], len(prepared.tokens)])) == line
    assert is_whole


# Rows.


@pytest.mark.parametrize("kind", ["doc", "full"])
@pytest.mark.parametrize("length", [4, 9, 32, 512])
def test_rows_hold_every_token_once(corpus, kind, length):
    corpus = data.Corpus(corpus)
    tokenizer, seen = corpus.tokenizer, np.zeros(len(corpus.tokens), int)
    for held_out in (False, True):
        rows = corpus.rows(length, kind, held_out)
        assert len(rows)
        for number, (start, stop) in enumerate(rows.index):
            row = rows.row(number)
            seen[start:stop] += 1
            assert len(row) <= length and (row[0], row[-1]) == (tokenizer.cls_id, tokenizer.sep_id)
            assert row[row > 4].tolist() == corpus.tokens[start:stop].tolist()
            inside = [boundary - start for boundary in corpus.documents if start < boundary < stop]
            assert np.flatnonzero(row == tokenizer.sep_id)[:-1].tolist() == [1 + at + i for i, at in enumerate(inside)]
            assert kind == "full" or not inside
            next_end = corpus.sentences[corpus.sentences.searchsorted(start, "right")]
            assert stop in corpus.sentences or next_end - start > length - 2  # only too long a sentence is split
            assert held_out == any(a <= start < b for a, b in corpus.meta["held_out"])
    assert (seen == 1).all()


def test_full_rows_are_full(corpus):
    rows = data.Corpus(corpus).rows(128, "full")
    assert np.median([len(rows.row(number)) for number in range(len(rows))]) > 118


@given(st.integers(1, 300), st.text(max_size=3))
def test_shuffled_is_a_permutation(count, key):
    assert sorted(data.shuffled(place, count, key) for place in range(count)) == list(range(count))


def test_each_epoch_has_every_row_once_in_a_new_order(corpus):
    rows = data.Rows(data.Corpus(corpus), np.zeros((100, 2)))
    stream = [number for step in range(29) for number in rows.for_step(step, 7, seed=1)]
    assert sorted(stream[:100]) == sorted(stream[100:200]) == list(range(100))
    assert abs(np.corrcoef([range(100), stream[:100], stream[100:200]])[np.triu_indices(3, 1)]).max() < 0.3
    assert rows.for_step(0, 7, seed=2) != stream[:7]


def test_a_late_step_costs_no_more_than_the_first(corpus):
    rows = data.Corpus(corpus).rows(32)

    def lines_run(step):
        lines = []

        def trace(frame, event, argument):
            lines.append(event)
            assert len(lines) < 100_000
            return trace

        before = sys.gettrace()
        sys.settrace(trace)
        try:
            rows.batch(rows.for_step(step, 8, seed=1))
        finally:
            sys.settrace(before)
        return len(lines)

    assert lines_run(1_000_000) < 3 * lines_run(0)
