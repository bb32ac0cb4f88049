import gzip
import json
import os
import random
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from helpers import CLEAN, ROOT, free_port, patterned_text, pieces, python
from hypothesis import given
from hypothesis import strategies as st

from extras.readers import text
from support import hub, sources
from support.cli import UserError

WIKIEXTRACTOR = '<doc title="A">\nA\n\nOne.\n</doc>\n<doc title="B">\nB\n\n</doc>\n<doc title="C">\nC\nTwo.\n</doc>'


def parquet(path, **columns):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.table(columns), path)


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
    account = capsys.readouterr().out
    assert "2 row(s) with a null" in account and "1 row(s) with a lone surrogate" in account


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a_jsonl", '{"text": "One."}\n{"text": "Tw', r"a\.jsonl, line 2: invalid or cut-off"),
        ("a_jsonl", '{"text": "One."}\n{"id": 2}', r"a\.jsonl, line 2 has no column 'text'"),
        ("a_jsonl", '{"id": 1, "body": "One."}', "its columns are id, body"),
        ("a_jsonl", '{"text": ["One."]}', "line 1: 'text' holds list"),
        ("a_parquet", "One.", "cannot be read as parquet"),
        ("a_txt_gz", gzip.compress(CLEAN.encode(), mtime=0)[:-12], "damaged or cut off"),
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


# Text that is wrapped in something.

PAGE = """<!-- saved --><!DOCTYPE html><HTML><head><title>No</title><style>b{}</style></head>
<body><h1>Tea &amp; caf&eacute;</h1><script>if (a<b) "<p>No"</script><p>O<b>ne</b>.<br>Two.<p>Three."""


@pytest.mark.parametrize(
    ("name", "content", "flags", "documents"),
    [
        (
            "a_txt",
            "id\tbody\r\n1\tOne, two.\r\n2\tThree.".encode("utf-16"),
            "--text-column body",
            ["One, two.", "Three."],
        ),
        ("a_dat", 'Export\n\nid,Text\n1,"One, two."\n2,Three.\n', "", ["One, two.", "Three."]),
        ("a_txt", "id\ttext\t\n1\tOne.\t\n", "", ["One."]),
        ("a_txt", "1\tOne.\n2\tTwo.\n", "--text-column 2", ["One.", "Two."]),
        ("a_jl", '{"body": "One."}\n{"body": "Two."}', "--text-column body", ["One.", "Two."]),
        ("a_log", '{ "id" : 1, "body" : "One."}\n{"body": "Two."}', "--text-column body", ["One.", "Two."]),
        ("a_json", '{\n "data": [\n  {"text": "One."},\n  {"text": "Two."}\n ]\n}', "", ["One.", "Two."]),
        ("saved", PAGE, "", ["Tea & caf\u00e9 One. Two. Three."]),
        ("a_htm", "One &lt; two.", "", ["One < two."]),
        (
            "wiki",
            '<doc title="Q&amp;A">\nQ&amp;A\n\nQ&amp;A &lt;3 &amp;amp; a&region\n</doc>',
            "",
            ["Q&A <3 &amp; a&region"],
        ),
        ("wiki", '<doc title="A">\nA\n' + "a" * 15_998 + "&amp;\n</doc>", "", ["a" * 15_998 + "&"]),
        ("wiki", '{"id": "1", "revid": "2", "text": "Q&amp;A"}', "", ["Q&A"]),
        ("a_txt", "Write &amp; for &.", "", ["Write &amp; for &."]),
    ],
    ids=range(13),
)
def test_wrapped_text_is_unwrapped(prepare, name, content, flags, documents):
    assert pieces(prepare(flags, **{name: content})) == documents


@pytest.mark.parametrize(
    ("content", "flags", "doubt"),
    [
        ("id\tbody\n1\tOne.\n2\tTwo.\n", "", "looks like a table"),
        ("id;body\n1;One.\n2;Two.\n", "--text-column review", "looks like a table"),
        ('{"body": "One."}\n', "", "looks like JSON"),
        ('<?xml version="1.0"?>\n<a>One.</a>', "", "looks like markup"),
        ("One.\nTwo.\n", "--text-column body", "has no column 'body'"),
        ("Pictures, text, sound\nare, alas, dear\nto make, buy, keep.\n", "", None),
        ("\tOne.\n\tTwo.\n\tThree.\n", "", None),
    ],
)
def test_what_may_not_be_prose_is_noted(prepare, capsys, content, flags, doubt):
    assert pieces(prepare(flags, a_txt=content)) == [" ".join(content.split())]
    notes = capsys.readouterr().err
    assert f"a.txt {doubt}" in notes if doubt else not notes


def test_a_folder_named_as_a_built_in_source_is_pointed_out(prepare, capsys):
    Path("sample").mkdir()
    Path("sample/a.txt").write_text("One.")
    assert pieces(prepare("./sample")) == ["One."] and not capsys.readouterr().err
    sources.Reader().open("sample", Path("out"))
    assert "write ./sample" in capsys.readouterr().err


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

    load = datasets.load_dataset_builder
    monkeypatch.setattr(hub, "answers", lambda: True)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets, "load_dataset_builder", lambda repo, config, **kw: load(f"hub/{repo}/{config or ''}"))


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


def test_a_fasta_file_gives_a_document_for_each_sequence(prepare, capsys):
    corpus = prepare(a_fa=">one|x 0.5\nMKTAYIAKQRQI\nSFV\n\n>two\r\nacgtacgtacgt*\r\n")
    assert pieces(corpus) == ["MKTAYIAKQRQISFV", "acgtacgtacgt*"] and "is FASTA" in capsys.readouterr().err
    assert pieces(prepare(a_txt="> quoted\nNevertheless, he went.")) == ["> quoted Nevertheless, he went."]


def test_a_corpus_of_one_document_is_told_how_to_split_it(prepare, capsys):
    prepare(a_txt="One.\nTwo.\n" * 300)
    assert "add --overwrite --split-on line" in capsys.readouterr().err
    assert pieces(prepare("--split-on line", a_txt="One.\nTwo.\n" * 300)) == ["One.", "Two."] * 300
