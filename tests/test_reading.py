"""What GLUE, SQuAD, a task of one's own and a corpus read alike, and that nothing is lost or leaked in silence."""

import csv
import json
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import tokenizers
from helpers import CREATURES, PATTERNS, pieces, read_jsonl, rows, run, squad_file, words

import data
import finetune
from extras import checkpoints as models
from extras.finetuning import command as fine_tuning
from support import cli
from support.cli import UserError

BOTH_READERS = pytest.mark.parametrize("task", ["sst2", "custom --text-column sentence"])


@pytest.fixture
def read(checkpoints):
    """The job that a folder of these files makes."""

    def read(task, files):
        Path("task").mkdir(exist_ok=True)
        for name, content in files.items():
            Path("task", name).write_text(content)
        flags = cli.parse(fine_tuning.Settings, "", words("--ckpt a --data task --task", task))
        return fine_tuning.read_jobs(flags, models.read(checkpoints["mlm"]))[0]

    return read


def table(labels, split="train"):
    return "sentence\tlabel\n" + "".join(f"{split} {number}\t{label}\n" for number, label in enumerate(labels))


def texts(job, split="train"):
    return [example.text for example in job.examples[split]]


# Text that the tokenizer does not know.


@pytest.fixture
def only_cats():
    """A tokenizer that knows two words."""
    vocabulary = {name: number for number, name in enumerate("[PAD] [UNK] [CLS] [SEP] [MASK] the cat".split())}
    backend = tokenizers.BertWordPieceTokenizer(vocabulary)
    backend.save("cats.json")
    return "cats.json"


def test_a_corpus_counts_a_few_unknown_tokens_and_refuses_many(only_cats, capsys):
    Path("few.txt").write_text("the cat the \U0001f600 " * 50)
    run(data.main, "few.txt --tokenizer", only_cats)
    assert "50 token(s) unknown to the tokenizer (25.0%)" in capsys.readouterr().out
    Path("many.txt").write_text("the \U0001f600 \U0001f601 \U0001f602 " * 50)
    with pytest.raises(UserError, match="75% of the tokens.*--tokenizer train"):
        run(data.main, "many.txt --tokenizer", only_cats)
    assert not Path("corpora/many").exists()


def test_a_task_counts_a_few_unknown_tokens_and_refuses_many(only_cats, read, capsys):
    def account(text):
        rows = dict.fromkeys(("train.tsv", "dev.tsv"), f"sentence\tlabel\nthe cat\t0\n{text}\t1\n")
        job = read("sst2", rows)
        source = replace(job.ckpt, tokenizer=cats.definition())
        fine_tuning.show_examples(finetune.with_features(replace(job, ckpt=source)))

    Path("cats.txt").write_text("the cat " * 50)
    run(data.main, "cats.txt --tokenizer", only_cats)
    cats = data.Corpus("corpora/cats").tokenizer
    account("the cat \U0001f600")
    assert "train: 2 examples; 1 with text unknown to the tokenizer" in capsys.readouterr().out
    with pytest.raises(UserError, match="of sst2's train set are unknown"):
        account("\U0001f600 " * 9)


# Leaks.

LEAKY = {"train.tsv": table("01" * 5), "dev.tsv": "sentence\tlabel\nTRAIN  0\t0\nnew\t1\n", "test.tsv": table("01")}


def test_rows_of_ones_own_are_all_trained_on_and_those_that_are_scored_too_are_counted(read, capsys):
    job = read("custom --text-column sentence", LEAKY)
    assert texts(job) == [f"train {number}" for number in range(10)] and job.seen == {"dev": {"0"}, "test": {"0", "1"}}
    fine_tuning.show_examples(finetune.with_features(job))
    assert "dev: 2 examples; 1 with a text that is in training" in capsys.readouterr().out


def test_glue_stays_as_published(read):
    job = read("sst2", LEAKY)
    assert len(job.examples["train"]) == 10 and not job.seen


def test_a_file_counts_once_however_it_is_reached(corpus, capsys):
    Path("txt").mkdir()
    for number, text in enumerate(PATTERNS):
        Path(f"txt/{number}.txt").write_text(text)
    Path("link.txt").symlink_to("txt/0.txt")
    run(data.main, "txt ./txt/ link.txt --out twice --tokenizer", corpus)
    assert pieces(data.Corpus("twice")) == PATTERNS
    assert f"{len(PATTERNS) + 1} file(s) that were named twice" in capsys.readouterr().out


@pytest.mark.parametrize(("documents", "words_each"), [(600, 5), (4, 700)])
def test_no_held_out_text_has_a_copy_that_is_trained_on(prepare, documents, words_each):
    lines = [" ".join(f"{number}-{place}" for place in range(words_each)) + "\n" for number in range(documents)]
    corpus = prepare("--split-on line", a_txt="".join(lines * 2))
    assert corpus.meta["repeated_documents"] == documents
    is_held_out = np.zeros(len(corpus.tokens), bool)
    for start, stop in corpus.meta["held_out"]:
        is_held_out[start:stop] = True
    trained = corpus.tokenizer.decode(corpus.tokens[~is_held_out].tolist())
    ends = [
        corpus.tokenizer.decode(corpus.tokens[start:stop].tolist()).split()[-2]
        for start, stop in corpus.meta["held_out"]
    ]
    assert ends and set(ends).isdisjoint(trained.split())


# Labels.


@pytest.mark.parametrize("labels", [("250.0", "250.00", "9.5"), ("A", "a", "b")])
def test_labels_that_may_be_two_classes_stop_it_until_the_kind_is_given(read, labels):
    with pytest.raises(UserError, match="write them alike. To read it as it is, add --kind class"):
        read("custom --text-column sentence", {"train.tsv": table(labels * 6)})
    assert set(read("custom --text-column sentence --kind class", {}).task.classes) == set(labels)


def test_codes_keep_their_spelling(read):
    labels = ("1.1", "1.10", "250.0")
    assert read("custom --text-column sentence", {"train.tsv": table(labels * 6)}).task.classes == labels


@pytest.mark.parametrize("mark", ["", "-", "-1", "NA", "null"])
def test_what_is_no_class_of_glues_may_mean_no_label(read, mark):
    job = read("sst2", {"train.tsv": table([*"01" * 20, mark]), "dev.tsv": table(["0", mark, "1"], "dev")})
    assert job.left_out["with no label"] == 1 and [example.label for example in job.examples["dev"]] == [0, None, 1]


# Files and their first rows.


@BOTH_READERS
@pytest.mark.parametrize("names", ["Shop_v1.0_train.tsv Shop_v1.0_dev.tsv", "Training.TSV valid.tsv"])
def test_both_readers_find_the_same_splits_and_pass_over_a_title(read, task, names):
    train, dev = names.split()
    job = read(task, {train: "Reviews, 2020\n\n" + table("01"), dev: table("01", "dev")})
    assert (texts(job), texts(job, "dev")) == (["train 0", "train 1"], ["dev 0", "dev 1"])


@BOTH_READERS
def test_both_readers_refuse_a_row_of_units(read, task):
    train = table("01" * 20).replace("\n", "\n(free text)\t(0 or 1)\n", 1)
    with pytest.raises(UserError, match=r"train.tsv, line 2: .*'\(0.or.1\)'"):
        read(task, {"train.tsv": train, "dev.tsv": table("01", "dev")})


@pytest.mark.parametrize(("marker", "flags"), [("<|endoftext|>", ""), ("=====", "--split-on marker:=====")])
@pytest.mark.parametrize("around", ["\n", ""])
def test_a_marker_ends_a_document_and_is_dropped(prepare, marker, flags, around):
    text = f"{around}{marker}{around}".join(PATTERNS)
    assert pieces(prepare(flags, a_txt=text + marker)) == PATTERNS
    assert pieces(prepare(flags, b_jsonl=json.dumps({"text": text}))) == PATTERNS


# Questions of one's own.


def questions(split, count, *dropped):
    rows = [(f"{split}{n}", "who had?", f"the {CREATURES[n % 6]} had {split} {n}", "the", 0) for n in range(count)]
    document = json.loads(squad_file(rows))
    for article in document["data"]:
        for question in (one for paragraph in article["paragraphs"] for one in paragraph["qas"]):
            for key in dropped:
                del question[key]
    return json.dumps(document)


def test_a_test_file_of_questions_needs_no_ids_and_no_answers(tune):
    Path("qa").mkdir()
    for split, content in {"train": (8, "id"), "dev": (3,), "test": (5, "id", "answers")}.items():
        Path(f"qa/Shop_v1.0_{split}.json").write_text(questions(split, *content))
    tune("--task squad --data qa --predictions answers.csv --save-best")
    rows = list(csv.DictReader(Path("answers.csv").read_text().splitlines()))
    assert [row["id"] for row in rows] == list("01234")
    assert all(
        row["prediction"] and row["prediction"] in f"the {CREATURES[n]} had test {n}" for n, row in enumerate(rows)
    )

    (best,) = Path("out").glob("*/*/*/best.pt")
    flags = "--task squad --eval-only --data qa/Shop_v1.0_test.json --predictions again.csv --out again --ckpt"
    run(finetune.main, flags, best)
    assert Path("again.csv").read_text() == Path("answers.csv").read_text()


# Advice that works.


def test_the_step_for_further_fields_works(read):
    content = table("0101").replace("2\t0", "2\t0\tfrom the web\tsee the licence")
    with pytest.raises(UserError, match="line 4: 4 fields.*cut -f 1-2 FILE"):
        read("custom --text-column sentence", {"train.tsv": content, "dev.tsv": table("01", "dev")})
    cut = subprocess.run(["cut", "-f", "1-2"], input=content, capture_output=True, text=True, check=True).stdout
    assert len(read("custom --text-column sentence", {"train.tsv": cut}).examples["train"]) == 4


def test_superglues_rte_is_read(read):
    row = json.dumps({"premise": "A.", "hypothesis": "B.", "label": "not_entailment", "idx": 0})
    assert read("rte", {"train.jsonl": row, "val.jsonl": row}).examples["dev"][0][1:] == ("A.", "B.", 1)


def test_the_step_for_texts_beside_labels_works(read):
    with pytest.raises(UserError, match="Then give --data NEW --text-column 1 --label-column 2") as caught:
        read("custom", {"train_text.txt": "a, b\r\nc\r\n" * 2, "train_labels.txt": "0\r\n1\r\n" * 2})
    subprocess.run(re.search(r"mkdir.*train\.tsv", str(caught.value))[0], shell=True, check=True)
    Path("NEW/dev.tsv").write_text("d\t1\n")
    assert rows(read("custom --data NEW --text-column 1 --label-column 2", {})) == [("a, b", "0"), ("c", "1")] * 2


@pytest.mark.parametrize(
    "names",
    ["train.text train.labels", "texts.txt labels.txt", "train.txt train_labels.txt", "X_train.csv y_train.csv"],
)
def test_other_names_for_texts_beside_labels_get_that_step_too(read, names):
    with pytest.raises(UserError, match="If the texts and the labels are in two files"):
        read("custom", dict.fromkeys(names.split(), "a\nb\n"))


def test_the_step_for_single_quotes_works(read):
    flags = "custom --text-column 2 --label-column 1"
    with pytest.raises(UserError, match="line 2: 3 fields.*Single quotes") as caught:
        read(flags, {"train.csv": "a;One.\nb;'Two; it''s \"so\".'\n" + "a;Three, four.\nb;Five.\n"})
    command = str(caught.value).partition("convert it: python")[2]
    subprocess.run(f"{sys.executable}{command} && mv NEW.csv task/train.csv", shell=True, check=True)
    assert texts(read(flags, {"dev.csv": "a,Six.\n"}))[:3] == ["One.", 'Two; it\'s "so".', "Three, four."]


def test_the_step_for_one_file_in_another_encoding_works(read):
    content = "text,label\n\u00e9t\u00e9,a\nhiver,b\n"
    Path("task").mkdir()
    Path("task/train.csv").write_bytes(content.encode("cp1252"))
    with pytest.raises(UserError, match="train.csv, line 2: not valid utf-8. Convert this file") as caught:
        read("custom", {"dev.csv": content})
    command = re.search("iconv.*NEW_FILE", str(caught.value))[0]
    subprocess.run(f"{command} && mv NEW_FILE task/train.csv", shell=True, check=True)
    job = read("custom", {})
    assert texts(job) == texts(job, "dev") == ["\u00e9t\u00e9", "hiver"]


def test_a_parquet_column_that_is_not_used_cannot_stop_a_command(tune, prepare):
    far = pyarrow.array([2**62] * 20, pyarrow.timestamp("ms"))
    columns = {"text": [f"row {n}" for n in range(20)], "label": [0, 1] * 10, "when": far, "deep": [[[{"a": 1}]]] * 20}
    columns["times"] = pyarrow.StructArray.from_arrays([far], ["at"])
    features = {"deep": [[{"a": {"dtype": "int64"}}]], "label": {"names": ["no", "yes"]}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pyarrow.parquet.write_table(pyarrow.table(columns, metadata=metadata), "all.parquet")
    assert pieces(prepare("all.parquet")) == columns["text"]
    tune("--task custom --data all.parquet --predictions new.jsonl")
    row, _ = read_jsonl("new.jsonl")
    assert row["label"] in ("no", "yes") and row["deep"] == [[{"a": 1}]] and str(2**62) in row["when"]


def test_a_space_as_a_word_is_named_as_the_cause(read):
    with pytest.raises(UserError, match="line 2.*space"):
        read("custom", {"train.conll": "the O\n  O\ncat B-PET\n\nowl O\n"})
