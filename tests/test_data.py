import copy
import gzip
import json
import os
import pickle
import random
import signal
import subprocess
import sys
import time
import unicodedata
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import tokenizers as backend
from helpers import ROOT, free_port, patterned_text, python, refused, run, words
from hypothesis import given
from hypothesis import strategies as st

import data
from support import hub, sentences, sources, text, word_cache
from support import tokenizer as tokenizers
from support.cli import UserError

CLEAN = "Mr. Dupr\u00e9 went to the caf\u00e9. It was\nshut!\n\nHe went home.\n"
WIKIEXTRACTOR = '<doc title="A">\nA\n\nOne.\n</doc>\n<doc title="B">\nB\n\n</doc>\n<doc title="C">\nC\nTwo.\n</doc>'
JOINED = "Mr. Dupr\u00e9 went to the caf\u00e9. It was shut! He went home."


@pytest.fixture
def prepare(corpus):
    def prepare(*arguments, **files):
        for name, content in files.items():
            Path(name.replace("_", ".")).write_bytes(content if isinstance(content, bytes) else content.encode())
        names = [name.replace("_", ".") for name in files]
        run(data.main, *names, *arguments, "--out out --overwrite --tokenizer", corpus)
        return data.Corpus("out")

    return prepare


def pieces(corpus, offsets=None):
    offsets = corpus.documents if offsets is None else offsets
    return [corpus.tokenizer.decode(corpus.tokens[a:b].tolist()) for a, b in pairwise(offsets)]


def parquet(path, **columns):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.table(columns), path)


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


def test_special_tokens_in_text_stay_text(prepare):
    written = "a <mask> b </s> c<pad>"
    corpus = prepare(a_txt=written)
    assert corpus.tokens.min() > 4 and pieces(corpus) == [written]
    for clone in (copy.deepcopy(corpus.tokenizer), pickle.loads(pickle.dumps(corpus.tokenizer))):
        assert clone.encode([written]) == [corpus.tokens.tolist()]


def test_special_pieces_of_a_unigram_model_stay_text():
    names = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    model = backend.models.Unigram([(name, 0.0) for name in names] + [(c, -9.0) for c in "<>/smak"], 3, False)
    assert min(tokenizers.Tokenizer(backend.Tokenizer(model).to_str()).encode(["a<mask></s>"])[0]) > 4


def test_saved_truncation_and_padding_are_switched_off(corpus):
    saved = backend.Tokenizer.from_file(str(corpus / "tokenizer.json"))
    saved.enable_truncation(3)
    saved.enable_padding(length=50)
    saved.save("tokenizer.json")
    assert tokenizers.load("tokenizer.json").encode([JOINED]) == tokenizers.load(corpus).encode([JOINED])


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
        pytest.param(gzip.compress(CLEAN.encode(), mtime=0), id="gzip"),
    ],
)
def test_saved_forms_give_the_clean_tokens(prepare, content):
    assert pieces(prepare(a_txt=content)) == [JOINED]


def test_the_locale_changes_nothing(corpus):
    Path("a.txt").write_bytes(CLEAN.encode())
    plain = {**os.environ, "LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert python(ROOT / "data.py", "a.txt --tokenizer", corpus, env=plain).returncode == 0
    assert pieces(data.Corpus("corpora/a")) == [JOINED]


def test_latin_1_is_refused_by_line_or_read_beside_utf_8(prepare):
    with pytest.raises(UserError, match=r"a\.txt, line 2.*--encoding"):
        prepare(a_txt=("Yes.\n" + CLEAN).encode("latin-1"))
    assert pieces(prepare("--encoding latin-1", a_txt=CLEAN.encode("latin-1"), b_txt=CLEAN)) == [JOINED] * 2


@pytest.mark.parametrize(
    ("flags", "content", "documents"),
    [
        ("", WIKIEXTRACTOR, ["One.", "Two."]),
        ("", " \n = A = \n \n One . \n = = Part = = \n = B = \n Two . \n", ["= A = One . = = Part = =", "= B = Two ."]),
        ("--split-on blank-line", "a\nb\n \nc\n", ["a b", "c"]),
        ("--split-on line", "a\nb\n\nc", ["a", "b", "c"]),
        ("--keep-newlines", "if a:\r\n    b\n\nc\n", ["if a:\n    b\nc"]),
        ("", '{"id": 1, "text": "One."}\n{"id": 2, "text": "Two."}\n', ["One.", "Two."]),
    ],
)
def test_documents(prepare, flags, content, documents):
    assert pieces(prepare(flags, wiki=content)) == documents


def test_tables(prepare):
    parquet("a.parquet", id=[1, 2], body=["One.", "Two."])
    with pyarrow.ipc.new_stream("b.arrow", (table := pyarrow.table({"body": ["Three."]})).schema) as stream:
        stream.write_table(table)
    corpus = prepare(
        "a.parquet b.arrow --text-column body", c_jsonl_gz=gzip.compress(b'{"body": "Four."}'), d_csv="Body\nFive."
    )
    assert pieces(corpus) == ["Four.", "Five.", "One.", "Two.", "Three."]


def test_null_and_surrogate_rows_are_skipped_and_counted(prepare, capsys):
    corpus = prepare(
        a_jsonl='{"text": "One."}\n{"text": null}\n\n{"text": "\\ud83d"}\n{"text": null}\n{"text": "Two."}'
    )
    assert pieces(corpus) == ["One.", "Two."]
    errors = capsys.readouterr().err
    assert "2 row(s) with a null" in errors and "1 row(s) with a lone surrogate" in errors


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a_jsonl", '{"text": "One."}\n{"text": "Tw', r"a\.jsonl, line 2: invalid or cut-off"),
        ("a_jsonl", '{"text": "One."}\n{"id": 2}', r"a\.jsonl, line 2 has no column 'text'"),
        ("a_jsonl", '{"id": 1, "body": "One."}', "its columns are id, body"),
        ("a_jsonl", '{"text": ["One."]}', "line 1: 'text' holds list"),
        ("a_parquet", "One.", "cannot be read as parquet"),
        ("a_txt_gz", gzip.compress(CLEAN.encode(), mtime=0)[:-12], "cut-off gzip"),
        ("a_pdf", "%PDF-1.4", "is not text"),
        ("a_txt", " \n\n", "no text"),
    ],
)
def test_bad_files_are_named_and_leave_nothing(prepare, name, content, message):
    with pytest.raises(UserError, match=message):
        prepare(**{name: content})
    assert not Path("out").exists()


def test_binary_and_hidden_files_are_skipped_aloud(prepare, capsys):
    Path("folder/.git").mkdir(parents=True)
    for name, content in {"a.txt": b"One.", ".hidden": b"No.", ".git/b": b"No.", "c.bin": bytes(range(256))}.items():
        Path("folder", name).write_bytes(content)
    assert pieces(prepare("folder")) == ["One."]
    errors = capsys.readouterr().err
    assert "skipped 3" in errors and ".hidden" in errors and "c.bin" in errors


def test_a_record_past_the_limit_is_refused(prepare, monkeypatch):
    monkeypatch.setattr(text, "MAX_RECORD", 100)
    with pytest.raises(UserError, match="line 1: a record may hold 100"):
        prepare(a_jsonl=json.dumps({"text": "a" * 200}))


@given(st.lists(st.text(" \n.ae\u0301", max_size=30), max_size=8))
def test_passages_are_short_and_join_to_the_document(parts):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sources, "PASSAGE", 12)
        passages = list(sources.Source("", lambda: iter([*parts, None])).passages())
    assert all(len(passage.text) <= 13 for passage in passages)
    assert "".join(passage.text for passage in passages).split() == "".join(parts).split()
    assert [passage.starts_document for passage in passages] == [i == 0 for i in range(len(passages))]


def test_a_20_mb_line_and_2_mb_without_a_space_lose_nothing_in_bounded_memory(corpus):
    measure = "import data, resource, sys; data.main(sys.argv[1:]); print(resource.getrusage(0).ru_maxrss)"
    line, peaks = patterned_text(random.Random(0), 600_000) + " <mask> " + "caf\u00e9." * 400_000, []
    for name, content in {"short": line[:9_000_000], "long": line}.items():
        Path(name).write_text(content)
        command = [sys.executable, "-c", measure, *words(name, "--tokenizer", corpus)]
        done = subprocess.run(command, env={**os.environ, "PYTHONPATH": str(ROOT)}, capture_output=True, check=True)
        peaks.append(int(done.stdout.split()[-1]))
    prepared = data.Corpus("corpora/long")
    assert len(line) > 20e6 and peaks[1] < 1.2 * peaks[0]
    assert prepared.tokens.min() > 4  # worker processes keep <mask> as text too
    is_whole = "".join(pieces(prepared, [*prepared.sentences[:-1:1000], len(prepared.tokens)])) == line
    assert is_whole


# The corpus folder.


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


# The Hub.


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ("wikitext --tokenizer train", ["Salesforce/wikitext", "local files"]),
        ("a.txt", ["roberta", "--tokenizer train"]),
    ],
)
def test_an_unreachable_hub_is_one_line(arguments, named):
    Path("a.txt").write_text(CLEAN)
    offline = {**os.environ, "HF_ENDPOINT": f"http://127.0.0.1:{free_port()}", "HF_HUB_CACHE": "cache"}
    done = python(ROOT / "data.py", arguments, env=offline)
    assert done.returncode == 1 and len(done.stderr.splitlines()) == 1
    assert all(name in done.stderr for name in named)


@pytest.fixture
def local_hub(monkeypatch):
    """`datasets` streams from the folder hub/namespace/name[/config] in place of the Hub."""
    import datasets

    load = datasets.load_dataset
    monkeypatch.setattr(hub, "list_files", lambda repo, kind: [])
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets, "load_dataset", lambda repo, config, **kw: load(f"hub/{repo}/{config or ''}", **kw))


def test_wikibooks_has_each_articles_first_row_and_whole_books(prepare, local_hub):
    long = patterned_text(random.Random(0), 3000)
    short = "Cats sleep.\n\nHistory\nThey always did.\n\nSee also\nDogs bark."
    parquet("hub/wikimedia/wikipedia/20231101.en/train-0.parquet", title=["Cats", "Long"], text=[short, long])
    parquet("hub/lucadiliello/bookcorpusopen/train-0.parquet", title=["Book"], text=[long])
    corpus = prepare("wikibooks")
    first, second, book = pieces(corpus)
    assert (first, book) == ("Cats sleep. They always did.", long)
    assert long.startswith(second) and second[-1] in ".!?" and 490 < np.diff(corpus.documents)[1] <= 510


def test_wikitext_rows_are_lines(prepare, local_hub):
    rows = ["", " = A = \n", "", " One . \n", " Two . \n", " = B = \n", " Three . \n"]
    parquet("hub/Salesforce/wikitext/wikitext-103-raw-v1/train-0.parquet", text=rows)
    assert pieces(prepare("wikitext")) == ["= A = One . Two .", "= B = Three ."]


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


def test_a_late_step_reads_only_its_own_rows(corpus, monkeypatch):
    rows, read, row = data.Corpus(corpus).rows(32), [], data.Rows.row
    monkeypatch.setattr(data.Rows, "row", lambda self, number: read.append(number) or row(self, number))
    rows.batch(rows.for_step(1_000_000, 8, seed=1))
    assert len(read) == 8


@pytest.fixture(scope="module")
def cached_tokenizers(tmp_path_factory):
    vocab = tmp_path_factory.mktemp("vocab") / "vocab.txt"
    vocab.write_text("\n".join("[PAD] [UNK] [CLS] [SEP] [MASK] a ##a s ##s ' . 1 ##1 e".split()))
    return tokenizers.train(["a's as. 's aa 11 1a \u00e9 a.a ... ' s"] * 9, 300), tokenizers.word_piece(vocab, {})


@given(st.lists(st.text(st.sampled_from("as'.1 \u00e9\u0301\u4e2d\x00\u200b<>") | st.characters(codec="utf-8"))))
def test_remembering_words_changes_no_id(cached_tokenizers, texts):
    texts = [" " * (len(text) % 2) + " ".join(text.split()) for text in texts if text.strip()] + ["a <mask> [SEP]"]
    for tokenizer in cached_tokenizers:
        cache = word_cache.WordCache(tokenizer)
        for _ in range(2):
            assert [np.frombuffer(ids, np.uint32).tolist() for ids in cache.encode(texts, True)] == tokenizer.encode(
                texts
            )
        assert cache.known


def test_a_tokenizer_whose_tokens_may_cross_spaces_is_not_cached():
    tokenizer = tokenizers.train(["New York"], 300)
    tokenizer.backend.add_tokens(["New York"])
    assert word_cache.WordCache(tokenizer).encode(["New York"], True) == [np.uint32(tokenizer.size).tobytes()]
