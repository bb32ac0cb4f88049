"""Where the data does not say, reading stops at the line; and the flags that a message suggests lead to a run."""

import json
import re
from pathlib import Path

import pytest
from helpers import labelled

from support.cli import UserError

MANY = range(30)


def lines(line_of, header=""):
    return header + "".join(line_of(number) + "\n" for number in MANY)


def conll(*columns):
    """Thirty sentences of three words. Each column is a function from a sentence's number to its three cells."""
    cells = [zip(*(column(number).split() for column in columns), strict=True) for number in MANY]
    return "\n".join("".join("\t".join(word) + "\n" for word in sentence) for sentence in cells)


def words(number):
    return f"cat{number} saw owl"


def entities(number):
    return "B-PET O B-BIRD"


def spans(label):
    return lines(lambda number: json.dumps({"text": f"row {number}", "label": label}))


RATED = lines(lambda number: f"row {number},{number % 5 + 0.5}", "text,label\n")
TICKS = lines(lambda number: f"row {number},{number % 2},{number % 3 // 2}", "text,late,rude\n")
BY_WORD = lines(lambda n: f"{n},cat{n},B-PET\n{n},saw,O")


@pytest.mark.parametrize(
    ("name", "content", "flags", "message"),
    [
        # Structure is no name.
        ("a.jsonl", spans([[0, 3, "PER"]]), "", "line 1: .* spans.*CoNLL"),
        ("a.jsonl", spans([0, 3, "PER"]), "", "line 1: .* spans"),
        ("a.jsonl", spans([{"start": 0, "end": 3, "label": "PER"}]), "--kind tags", "line 1: .* spans"),
        ("a.jsonl", spans([[0, 3, "PER"]]), "--kind class", "line 1: .* spans"),
        ("a.jsonl", spans({"joy": 1, "fear": 0}), "--kind labels", "line 1: .* structure"),
        ("a.tsv", labelled("[(0, 3, 'PER')]", "[]"), "--kind labels", "line 2: .* spans"),
        ("a.tsv", labelled("[[0, 1], [1, 0]]", "[]"), "--kind labels", "line 2: .* structure"),
        ("a.tsv", labelled("{'joy': 1}", "a"), "", "line 2: .* structure"),
        ("a.tsv", labelled("a", "array([0, 1])"), "--kind labels", "line 3: .* structure"),
        ("a.tsv", labelled("a", "['a', 'b'"), "--kind labels", "line 3: .* structure"),
        # A few cells disagree with the rest.
        (
            "a.conll",
            conll(words, lambda n: "B-PET 0 O" if n == 2 else "B-PET O O"),
            "",
            "line 10: 'saw' has the tag '0'",
        ),
        ("a.conll", conll(words, lambda n: "B-PET 0 I-PET"), "", "line 2: 'saw' has the tag '0'"),
        ("a.conll", conll(words, lambda n: "B I O" if n else "B I 0"), "", "line 3: 'owl' has the tag '0'"),
        ("a.conll", conll(words, lambda n: "B-NP B-VP B-NP", lambda n: f"B-X O {'O' if n else 'X'}"), "", "line 3"),
        ("a.tsv", labelled("(0, 1, 0)", "(1, 1, 0)", "(1, 0)"), "", "line 4: .* other rows have 3 zeros and ones"),
        ("a.csv", TICKS + "last,2,0\n", "--label-column late rude", "line 32: the column 'late' holds '2'"),
        ("a.csv", "text,label,split\na,x,train\nb,y,dev\nc,x,tset\n", "", "line 4: the split 'tset'"),
        # A row is no example.
        ("a.csv", RATED + "Total,75\n", "--kind score", "line 32: its label is the sum of all"),
        ("a.csv", RATED + ",75\n", "--kind score", "line 32: its label is the sum of all"),
        ("a.csv", "Moods,\n" + "x,a\ny,b\n" * 3, "--text-column 2 --label-column 1", "line 1: no other row .* title"),
        ("a.tsv", labelled(*"ab" * 3).replace("\n", "\n\tkg\n", 1), "", "line 2: no other row .* row of units"),
        # There is nothing to learn.
        ("a.tsv", labelled("a|b", "b", "", "", ""), "--kind labels", "line 4: 3 of 5 .* --missing-label ''"),
        ("a.txt", "Ann met Bo.\nThey left for Rome.\n", "--kind tags", "lines of text, and no tags"),
        ("a.conll", conll(lambda n: "1 2 3", words), "", "has no column 'tags'"),
        ("a.csv", TICKS, "--kind class --label-column late rude", "goes with --kind labels"),
        ("a.csv", BY_WORD, "--kind class --group-column 1", "goes with --kind tags"),
    ],
)
def test_a_doubtful_file_stops_the_reader_at_its_line(read, name, content, flags, message):
    Path(name).write_text(content)
    with pytest.raises(UserError, match=message):
        read(data=name, flags=flags)


def test_a_column_that_only_resembles_splits_can_be_overruled(read):
    Path("a.csv").write_text(lines(lambda n: f"row {n},{n % 2},{'train' if n % 3 else 'bus'}", "text,label,vehicle\n"))
    with pytest.raises(UserError, match="line 2: the split 'bus' .* add --split-column ''"):
        read(data="a.csv")
    assert sum(map(len, read(data="a.csv", flags="--split-column=").examples.values())) == 30


def test_a_split_may_not_be_given_twice(read):
    with pytest.raises(UserError, match="train.csv, line 4 is marked dev, though dev.csv is there"):
        read("text,label,split\na,x,train\nb,y,train\nc,x,dev\n")


@pytest.mark.parametrize(
    ("content", "column"),
    [
        (conll(words, lambda n: "NN VB NN", lambda n: "B-NP B-VP B-NP", lambda n: "B-PET O O"), "B-PET"),
        (conll(words, lambda n: "O O O", entities), "B-PET"),
        (conll(entities, words), "B-PET"),
        (conll(words, lambda n: "NN VB NN"), "NN"),
        (conll(words, lambda n: "person O place"), "person"),
    ],
)
def test_the_documented_column_of_conll_stays(read, content, column):
    assert read(content, name="train.conll").examples["train"][0].label[0] == column


@pytest.mark.parametrize("text", ["Average.", ":)", "Total", "", "text", "(none)"])
def test_no_row_is_refused_for_its_words(read, text):
    header, rest = RATED.split("\n", 1)
    for flags in ("--kind score", ""):
        for content in (f"{RATED}{text},2.5\n", f"{header}\n{text},2.5\n{rest}"):
            assert len(read(content, flags).examples["train"]) == 31
    assert len(read(f"{text},2.5\n{rest}", "--text-column 1 --label-column 2").examples["train"]) == 31


def test_two_signs_between_labels_are_pointed_out(read, capsys):
    assert read(labelled("a,b", "b;a", "a", "b"), "--kind labels").task.classes == ("a", "a,b", "b")
    printed = capsys.readouterr()
    assert "labels are divided by ';'" in printed.out and "'a,b' is read as one label" in printed.err


NESTED = conll(lambda n: "1 2 3", words, entities, lambda n: "O O B-PET" if n < 9 else "O O O")
RARE = conll(words, entities, lambda n: "O O O" if n else "O B-ACT O")
TWO_LABELS = lines(lambda n: f"row {n},{'ab'[n % 2]},{'xyz'[n % 3]}", "text,label,labels\n")
SPARSE = "text,label\n" + "".join(f"row {n},{'ab'[n % 2] if n < 20 else ''}\n" for n in range(300))
NUMBERED_TAGS = lines(lambda n: json.dumps({"tokens": words(n).split(), "ner_tags": [0, 0, 1]}))
ANSWERED = lines(lambda n: f"row {n},{'ab'[n % 2]},{'accept' if n % 3 else 'reject'}", "text,label,answer\n")
LATE_LIST = "".join(f"__label__{'ab'[n % 2]} row {n}\n" for n in range(1001)) + "__label__a __label__b last\n"


@pytest.mark.parametrize(
    ("name", "content", "flags", "advice", "metric"),
    [
        ("a.tsv", NESTED, "", "--label-column 3", "entity_f1"),
        ("a.tsv", NESTED, "", "--label-column 4", "entity_f1"),
        ("a.conll", RARE, "", "--label-column 2", "entity_f1"),
        ("a.txt", conll(words, lambda n: "NN VB NN"), "", "--kind tags", "accuracy"),
        ("a.tsv", "text\tlabel\n" + conll(words, lambda n: "NN VB NN"), "", "--kind class", "accuracy"),
        ("a.csv", TWO_LABELS, "", "--label-column labels", "accuracy"),
        (
            "a.csv",
            lines(lambda n: f"row {n},a {n},{n % 2}", "text,sentence,label\n"),
            "",
            "--text-column text",
            "accuracy",
        ),
        ("a.csv", SPARSE, "", "--label-column label", "accuracy"),
        ("a.tsv", labelled(*[0, 1] * 15, "O"), "", "--kind class", "accuracy"),
        ("a.tsv", labelled(*["a", "b"] * 15, "['a', 'b']"), "", "--kind labels", "micro_f1"),
        ("a.tsv", labelled(*["red|big", "red", "big"] * 8), "", "--kind labels", "micro_f1"),
        ("a.tsv", labelled(*[8, 20, 6, "8,20"] * 8), "", "--kind labels", "micro_f1"),
        ("a.tsv", labelled(*[2, 5, 3, "2,5"] * 8), "", "--kind score", "spearman"),
        ("a.tsv", labelled(*["science", "fiction", "science fiction"] * 8), "", "--kind class", "accuracy"),
        ("a.csv", ANSWERED, "", "--label-column answer", "accuracy"),
        ("a.csv", ANSWERED, "", "--label-column label", "accuracy"),
        ("a.csv", RATED + "the best,75\n", "--kind score", "--label-column label", "spearman"),
        (
            "a.csv",
            "one,rare\n" + RATED.partition("\n")[2],
            "--text-column 1 --label-column 2",
            "--kind class",
            "accuracy",
        ),
        ("a.tsv", labelled(*["low", "high", "(5, 9)"] * 10), "", "--kind class", "accuracy"),
        ("a.conll", conll(words, lambda n: "B-PET 0 I-PET"), "", "--kind tags", "entity_f1"),
        ("a.txt", LATE_LIST, "--max-train 32", "--kind labels", "micro_f1"),
        ("a.jsonl", NUMBERED_TAGS, "", "--kind tags", "accuracy"),
        ("a.csv", lines(lambda n: f"cat{n} saw,B-PET O\nsaw {n},O O", "text,label\n"), "", "--kind tags", "entity_f1"),
        ("a.csv", "NAME,text,label\n" + BY_WORD, "", "--group-column NAME", "entity_f1"),
        ("a.csv", "NAME,word,tag\n" + BY_WORD, "--kind tags", "--group-column NAME", "entity_f1"),
        (
            "a.txt",
            ("sent_id,word,tag\n" + BY_WORD).replace(",", "\t"),
            "--kind tags",
            "--group-column sent_id",
            "entity_f1",
        ),
        ("a.csv", RATED.replace("row", "café").encode("cp1252"), "--kind score", "--encoding cp1252", "spearman"),
        (
            "a.csv",
            RATED.replace("text", "文,text").replace("row", ",a").encode("utf-16-le"),
            "--kind score",
            "--encoding utf-16-le",
            "spearman",
        ),
        ("a.csv", RATED.replace("text,label", "body,stars"), "", "--text-column body --label-column stars", "accuracy"),
        ("a.csv", RATED.partition("\n")[2], "", "--text-column 1 --label-column 2", "accuracy"),
        ("a.csv", TICKS, "", "--label-column late rude", "micro_f1"),
    ],
)
def test_following_an_errors_advice_gives_a_run(tune, name, content, flags, advice, metric):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(UserError) as caught:
        tune("--task custom --data", name, flags)
    assert advice in str(caught.value) or all(word in str(caught.value) for word in re.findall(r"--\S+", advice))
    assert tune("--task custom --data", name, flags, advice)["tasks"]["custom"]["metric"] == metric


@pytest.mark.parametrize(("content", "metric"), [(RATED, "spearman"), (labelled(*["a|b", "b"] * 15), "micro_f1")])
def test_following_a_notes_advice_gives_a_run(tune, capsys, content, metric):
    Path("a.csv").write_text(content)
    tune("--task custom --data a.csv")
    advice = re.search(r"add (--kind \w+)", capsys.readouterr().err)[1]
    assert tune("--task custom --data a.csv", advice)["tasks"]["custom"]["metric"] == metric
