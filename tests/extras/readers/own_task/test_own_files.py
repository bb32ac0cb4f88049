"""Reading a user's own task."""

import bz2
import json
import random
import tracemalloc
from collections import Counter
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from helpers import labelled, labels, rows
from hypothesis import given
from hypothesis import strategies as st

import finetune
from extras.readers import text
from extras.readers.own_task.splits import hold_out
from support import cli
from support import tokenizer as tokenizers
from support.cli import UserError
from support.examples import Example

# Tables.

CUSTOM = 'text,label\n"Caf\u00e9, ""nice""",Good\nbad,-1\n'


@pytest.mark.parametrize(
    "content",
    [
        CUSTOM,
        CUSTOM.encode("utf-16"),
        CUSTOM.encode("utf-8-sig"),
        CUSTOM.replace("\n", "\r\n"),
        CUSTOM.replace("text,label", " Text , LABEL"),
        CUSTOM.replace("\nbad", "\n\n,\nbad"),
        CUSTOM.replace("\n", ",,\n"),
        CUSTOM.replace("-1", " -1.0 "),
        CUSTOM.replace("\u00e9", "e\u0301"),
        CUSTOM.replace("-1", "-1.00E+00").replace(", ", ",\xa0"),
        '"text"\t"label"\n"Caf\u00e9, ""nice"""\t"Good"\n"bad"\t"-1"\n',
        "Reviews, 2020\n\n" + CUSTOM,
        'sep=;\ntext;label\n"Caf\u00e9, ""nice""";Good\nbad;-1',
        'label\tid\ttext\nGood\t1\t"Caf\u00e9, ""nice"""\n-1\t2\tbad\n',
    ],
)
def test_saved_forms_of_a_custom_csv(read, content):
    assert rows(read(content)) == [('Caf\u00e9, "nice"', "Good"), ("bad", "-1")]


def test_a_table_may_be_compressed(read):
    assert rows(read(bz2.compress(CUSTOM.encode()), name="train.csv.bz2")) == rows(read(CUSTOM, name="other.csv"))


@pytest.mark.parametrize(
    ("name", "content", "flags", "message"),
    [
        ("train.csv", "review,label\na,b\n", "", "no column 'text'; its columns are review, label.*--text-column"),
        ("train.csv", "text,label\na, b,c\n", "", "line 2: 3 fields"),
        ("train.csv", "text,label,note\na,x,\nb, c,y,\n", "", "line 3: 4 fields"),
        ("train.csv", 'text,label\n"a,b\nc,d\n', "", "line 2: unbalanced quotes"),
        ("train.csv", "text,label\na,1\nb,1.0\n", "", "at least two different labels"),
        ("train.csv", "text,label\ncaf\u00e9,x\n".encode("cp1252"), "", "line 2.*--encoding"),
        ("train.csv", "text,label\n,x\n,y\n", "", "'text' is empty in every row"),
        ("train.csv", "text,label\na,x\nb,y\n", "--text-column 1 --label-column 2", "line 1: .* is a header"),
        ("train.csv", "a,x\nb,y\n", "--text-column 1 --label-column 3", "no column 3"),
        ("train.csv", "a,x\nb,y\n", "--text-column 1 --label-column 1", "different columns"),
        ("train.csv", "text,label\na,x\nb,y\n", "--text-column text other", "no column 'other'"),
        ("train.csv", "text,label\na,1\nb,many\n", "--kind score", "line 3: the score 'many'"),
        ("train.csv", "text,label\na,1\nb,inf\n", "--kind score", "line 3: the score 'inf'"),
        ("train.csv", 'text,label\na,1\nb,"1,500"\n', "--kind score", "decimals or thousands"),
        ("train.xlsx", b"PK\x03\x04", "", "cannot be read as a workbook"),
        ("train.jsonl", '{"text": null, "label": 1}', "", "line 1: expected text"),
        ("train.jsonl", '{"text": "a", "label": [1]}', "--kind class", "line 1: .* is a list.*--kind labels$"),
        ("train.jsonl", '{"tokens": ["a", "b"], "tags": ["O"]}', "", r"line 1: 2 word\(s\) but 1 tag"),
        ("train.conll", "a O\nb O\nc\nd B-X\n", "", "line 3: 1 fields"),
        ("train-00000-of-00002.jsonl", "", "", "expected 2 train file"),
    ],
)
def test_bad_files_are_named(read, name, content, flags, message):
    with pytest.raises(UserError, match=message):
        read(content, flags, name)


def test_columns_by_name_are_reported_with_the_classes(read, capsys):
    job = read("id,Body,mood\n1,a,up\n2,b,down\n3,c,up\n", "--text-column body --label-column mood")
    assert rows(job) == [("a", "up"), ("b", "down"), ("c", "up")]
    said = capsys.readouterr().out
    assert "text from 'Body', label from 'mood'; left out: 'id'" in said and "2 classes: up (2), down (1)" in said


@pytest.mark.parametrize(
    "content",
    ['"3","A, a","b"\n"4","C","d"\n', "3\tA, a\tb\r\n\r\n4\tC\td", "3;A, a;b\n4;C;d\n", "\ufeff3|A, a|b\n4|C|d\n"],
)
def test_a_file_with_no_header_keeps_its_first_row(read, content):
    assert rows(read(content, "--text-column 2 3 --label-column 1")) == [("A, a", "b", "3"), ("C", "d", "4")]


@pytest.mark.parametrize("names", ["text,text_pair", "sentence1,sentence2", "Premise,Hypothesis", "text_a,text_b"])
def test_a_second_text_under_a_usual_name_is_used(read, names):
    assert rows(read(f"{names},label\na,b,x\nc,d,y\n")) == [("a", "b", "x"), ("c", "d", "y")]


@pytest.mark.parametrize("wrap", [lambda rows: rows, lambda rows: {"version": 1, "data": rows}])
@pytest.mark.parametrize("indent", [None, 2])
def test_json_may_be_one_value(read, wrap, indent):
    content = json.dumps(wrap([{"text": "a", "label": "x"}, {"text": "b", "label": "y"}]), indent=indent)
    assert rows(read(content, name="train.json")) == [("a", "x"), ("b", "y")]


def test_a_json_value_past_the_limit_is_refused(read, monkeypatch):
    monkeypatch.setattr(text, "MAX_DOCUMENT", 100)
    with pytest.raises(UserError, match="over 100 characters: save it as JSON Lines"):
        read(json.dumps([{"text": "a", "label": "x"}] * 9), name="train.json")


# Labels.


def test_different_labels_stay_different(read):
    cells = ["2", "2,000", "2.000", "C", "C+", "C++", "-2", "+2", "1.5", "15"]
    assert labels(read(labelled(*cells), name="train.tsv")) == cells


@pytest.mark.parametrize(
    ("cells", "flags", "advice"),
    [
        ([0.5, 1.5, 4], "", "--kind score"),
        ([1, 2, 3, 4, 5], "", "--kind score"),
        (["red|big", "red", "blue"], "", "--kind labels"),
        (["3,7", "3", "7,1,2"], "", "--kind labels"),
        (["8,20", "27", "3"], "", "--kind labels"),
        ([0, 1], "", None),
        (["up", "down", "level"], "", None),
        ([1, 2, 3], "--kind class", None),
    ],
)
def test_a_doubtful_kind_of_label_is_noted(read, capsys, cells, flags, advice):
    read(labelled(*cells), flags)
    notes = capsys.readouterr().err
    assert advice in notes if advice else not notes


@pytest.mark.parametrize(
    "cells",
    [["1200.5", "-1", "NA"], ["1200,5", "\u22121", ""], ["1,200.5", "-1.0", "nan"], ["1.200,5", "-1E+00", "#N/A"]],
)
def test_scores_as_they_are_written(read, cells):
    assert labels(read(labelled(*cells), "--kind score --missing-label NA nan #N/A")) == [1200.5, -1, None]


@pytest.mark.parametrize(
    "cells",
    [
        ["a|b", "b", ""],
        ["a, b", " b", ""],
        ["a;b;a", "b;", ""],
        ["['a', 'b']", '["b"]', "[]"],
        ["['a' 'b']", "b", "[]"],
    ],
)
def test_several_labels_as_they_are_written(read, cells):
    assert labels(read(labelled(*cells), "--kind labels")) == [["a", "b"], ["b"], []]


def test_lists_of_labels_need_no_flag_and_may_be_zeros_and_ones(read):
    content = '{"text": "a", "labels": [1, 0, 1]}\n{"text": "b", "labels": [0, 1, 0]}'
    assert labels(read(content, name="train.jsonl")) == [["0", "2"], ["1"]]


# Tags.

TAGGED = [("Ann\n#\nran", ["B-PER", "O", "O"]), ('"\nRome', ["O", "B-LOC"])]
CONLL = 'Ann\tB-PER\n#\tO\nran\tO\n\n"\tO\nRome\tB-LOC\n'


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("train.conll", CONLL),
        ("train.conll", CONLL.replace("\n\n", "\n\t\n\n").replace("\n", "\r\n").encode("utf-16")),
        ("train.tsv", "Word\tTag\n" + CONLL),
        ("train.txt", "-DOCSTART- -X- -X- O\n\n" + CONLL.replace("\t", " NN I-NP ")),
        (
            "train.iob2",
            '# id = 1\n1\tAnn\tB-PER\t-\n2\t#\tO\t-\n3\tran\tO\t-\n\n# id = 2\n1\t"\tO\t-\n2\tRome\tB-LOC\t-',
        ),
        ("train.jsonl", "\n".join(json.dumps({"tokens": words.split(), "ner_tags": tags}) for words, tags in TAGGED)),
        ("train.csv", "tokens;tags\n['Ann', '#', 'ran'];['B-PER', 'O', 'O']\n\"\"\" Rome\";O B-LOC\n"),
    ],
)
def test_saved_forms_of_tagged_words(read, name, content):
    job = read(content, "--kind tags", name)
    assert rows(job) == TAGGED and job.task.metrics[0] == "entity_f1"


def test_the_hubs_numbered_tags_get_their_names(read):
    features = {"ner_tags": {"feature": {"names": ["O", "B-PER", "B-LOC"]}}}
    columns = {"tokens": [words.split() for words, _ in TAGGED], "ner_tags": [[1, 0, 0], [0, 2]]}
    table = pyarrow.table(columns, metadata={"huggingface": json.dumps({"info": {"features": features}})})
    for split in ("train", "validation"):
        pyarrow.parquet.write_table(table, f"{split}.parquet")
    assert rows(read()) == TAGGED


def test_conll_u_gives_parts_of_speech_and_accuracy(read):
    lines = ["1-2 du _ _", "1 de _ ADP", "2 le _ DET", "2.1 est _ AUX", "3 pain _ NOUN"]
    job = read("".join("\t".join(line.split() + ["_"] * 6) + "\n" for line in lines), name="train.conllu")
    assert rows(job) == [("de\nle\npain", ["ADP", "DET", "NOUN"])] and job.task.metrics == ["accuracy"]


# A dev set from the training rows.


def test_one_file_is_split_by_class_and_always_alike(read):
    Path("all.tsv").write_text(labelled(*["a"] * 200, *["b"] * 50, *["c"] * 10, "d"))
    job = read(data="all.tsv")
    assert Counter(labels(job)) == {"a": 20, "b": 5, "c": 1} and len(rows(job)) == 235
    assert rows(job, "dev") == rows(read(data="all.tsv", flags="--seeds 7"), "dev")


@given(st.lists(st.tuples(st.integers(0, 40), st.booleans(), st.integers(0, 3)), min_size=1, max_size=120))
def test_equal_texts_stay_on_one_side_and_train_has_every_class(drawn):
    examples = [
        Example(str(place), f"Text  {number}" if is_loud else f"text {number}", None, label)
        for place, (number, is_loud, label) in enumerate(drawn)
    ]
    train, dev = hold_out(examples)
    assert sorted(train + dev) == sorted(examples)
    assert not {one.text.split()[1] for one in train} & {one.text.split()[1] for one in dev}
    assert {one.label for one in train} == {one.label for one in examples}


def test_held_out_scores_span_their_range():
    scores = random.Random(0).sample(range(1000), 1000)
    _, dev = hold_out([Example(str(score), str(score), None, float(score)) for score in scores])
    assert Counter(one.label // 100 for one in dev) == dict.fromkeys(range(10), 10)


def test_too_few_rows_to_split_are_refused(read):
    Path("all.tsv").write_text(labelled("a", "b"))
    with pytest.raises(UserError, match="too few different texts"):
        read(data="all.tsv")


# Size.


def test_a_huge_cell_is_cut_before_it_is_tokenized(corpus):
    tokenizer = tokenizers.load(corpus)
    huge, short = (Example("", "the cat " * count, "the owl " * count, 0) for count in (4_000_000, 100))
    tracemalloc.start()
    (row,) = finetune.Classes().features([huge], tokenizer, 32, for_training=True)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1_000_000 and [row] == finetune.Classes().features([short], tokenizer, 32, for_training=True)


def test_reading_and_encoding_show_progress_without_a_terminal(read, capsys, monkeypatch):
    monkeypatch.setattr(cli, "LINE_EVERY", 2)
    finetune.with_features(read(labelled("a", "b", "a")))
    shown = capsys.readouterr().err
    assert "reading train.csv: 2 rows" in shown and "encoding: 2 rows" in shown
