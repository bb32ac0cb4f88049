"""A labelled row is always trained on, what is written in a label cell is a label, and a guess changes no data."""

import csv
import json
import random
import re
from collections import Counter
from pathlib import Path

import pytest
from helpers import labelled, labels, only, read_json, read_jsonl, refused, rows, run, squad_file

import finetune
from extras.readers.own_task.splits import hold_out
from support.cli import UserError
from support.examples import Example
from tools import compare
from tools.compare import evidence

SPELLINGS = "yes Yes YES no no. NA n/a nan null None - + _ -1 0 1 +1 01 2 2.5 2.50 A a C# unsup label total ?".split()
SPELLINGS += ["a b", "a_b", "(0, 5]", "caf\u00e9", "cafe"]
TEXTS = ["ok", "OK", "o k", "yes", "Average.", ":)", "Total", "NA", 'a "b", c', "dog .", "dog."]


def write_csv(path, table):
    with open(path, "w", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *table])


def flags_in(message):
    """What a message offers to read the file as it is."""
    return re.findall(r"--kind (?:class|tags)|--label-column label|--missing-label(?= with no value)", message)[-1:]


@pytest.mark.parametrize("kind", ["class", "labels", "tags"])
def test_it_stops_and_names_a_flag_or_trains_on_every_row_under_its_own_label(read, kind):
    outcomes = Counter()
    for seed in range(100):
        rng = random.Random(seed)
        names = rng.sample([name for name in SPELLINGS if kind == "class" or " " not in name], rng.randint(2, 5))
        drawn = names + rng.choices(names, [10**-rank for rank in range(len(names))], k=rng.randint(15, 40))
        rng.shuffle(drawn)
        table = [(rng.choice([*TEXTS, *[f"row {n}"] * 9]), name) for n, name in enumerate(drawn)]
        if kind == "tags":
            table = [(text, " ".join([name] * len(text.split()))) for text, name in table]
        if kind == "labels":
            table = [(text, "|".join(dict.fromkeys([name, rng.choice([name, names[0]])]))) for text, name in table]
        Path(str(seed)).mkdir()
        write_csv(f"{seed}/train.csv", table)
        write_csv(f"{seed}/test.csv", [(text, "") for text in TEXTS])
        if has_dev := seed % 2:
            write_csv(f"{seed}/dev.csv", rng.sample(table, 4))

        flags = [] if kind == "class" else [f"--kind {kind}"]
        while True:
            try:
                job = read(data=str(seed), flags=" ".join(flags))
                break
            except UserError as error:
                assert set(flags_in(str(error))) - set(flags), error
                flags += flags_in(str(error))
                outcomes["stopped"] += 1

        def written(split, job=job):
            join = {"class": str, "labels": "|".join, "tags": " ".join}[kind]
            return [(text.replace("\n", " "), join(label)) for text, label in rows(job, split)]

        held_out = [] if has_dev else written("dev")
        assert Counter(written("train") + held_out) == Counter(table) and len(held_out) < len(table) / 3
        learnt = {name for _, label in rows(job) for name in ([label] if kind == "class" else label)}
        assert learnt == set(job.task.classes) == set(names)
        outcomes["read"] += 1
    assert outcomes["read"] == 100 and (outcomes["stopped"] or kind == "tags")  # --kind tags settles all


def test_a_label_that_is_never_the_rarest_of_its_row_is_not_all_held_out():
    examples = [Example(str(n), str(n), None, [f"a{n // 2}"]) for n in range(40)]
    dev = hold_out(examples)[1]
    marked = [one._replace(label=[*one.label, "z"]) if one in dev else one for one in examples]
    assert len(dev) > 1 and any("z" in one.label for one in hold_out(marked)[0])


# What may mean "no label".


@pytest.mark.parametrize(
    ("others", "mark"), [("0 +1", "-1"), ("0 1 2", "-1"), ("EU AS", "NA"), ("0 1", "nan"), ("+ 0", "-")]
)
def test_a_value_that_may_be_either_stops_it_and_both_flags_work(read, others, mark):
    cells = [*others.split() * 10, mark]
    with pytest.raises(UserError, match=f"line {len(cells) + 1}: .*--missing-label {mark}. .*--kind class$"):
        read(labelled(*cells))
    assert labels(read(flags="--kind class")) == cells
    assert labels(read(flags=f"--missing-label {mark}")) == [*cells[:-1], None]


def test_a_common_minus_one_is_a_class_and_rs_bare_na_is_no_exception(read):
    assert labels(read(labelled(-1, 0, 1))) == ["-1", "0", "1"]
    with pytest.raises(UserError, match="--missing-label NA"):
        read('"","text","label"\n"1","a","x"\n"2","b",NA\n"3","c","y"\n')


@pytest.mark.parametrize(
    ("kind", "cells", "mark"), [("class", "0 1", "-1"), ("labels", "a|b b", "NA"), ("score", "1 2", "?")]
)
def test_a_value_that_training_lacks_is_never_scored_as_a_label(read, kind, cells, mark):
    Path("test.csv").write_text(labelled(mark, mark))
    with pytest.raises(UserError, match=f"test.csv, line 2: .*add --missing-label '?{re.escape(mark)}'?$"):
        read(labelled(*cells.split()), f"--kind {kind}")
    assert [one.label for one in read(flags=f"--kind {kind} --missing-label {mark}").examples["test"]] == [None, None]


def test_an_underscore_may_be_the_outside_tag(read):
    content = "the\t_\ncat\tB-PET\n\nit\t_\nran\t_\n"
    with pytest.raises(UserError, match="line 4: '_' may be a label.*--missing-label _.*--kind tags"):
        read(content, name="train.conll")
    job = read(flags="--kind tags")
    assert labels(job) == [["_", "B-PET"], ["_", "_"]] and job.task.metrics[0] == "entity_f1"
    assert job.kind.metrics["entity_f1"]([["_", "B-PET"], ["B-PET", "_"]], labels(job)) == pytest.approx(2 / 3)
    assert labels(read(flags="--missing-label _")) == [["_", "B-PET"], None]


def test_spellings_in_train_are_never_merged_and_those_of_dev_find_their_class(read, capsys):
    cells = ["Good"] * 20 + ["bad", "good."]
    with pytest.raises(UserError, match="'Good', 'good.'. If they are one label"):
        read(labelled(*cells))
    assert labels(read(flags="--kind class")) == cells
    Path("train.csv").write_text(labelled("Good", "1"))
    Path("dev.csv").write_text(labelled("good", "1.0"))
    assert labels(read()) == ["Good", "1"] and "'good' as 'Good'" in capsys.readouterr().err


def test_tags_in_lower_case_stay_so_and_are_scored_as_entities(read):
    job = read("Ann b-per\nLee i-per\nran o\n", name="train.conll")
    assert labels(job) == [["b-per", "i-per", "o"]] and job.task.metrics[0] == "entity_f1"
    assert job.kind.metrics["entity_f1"]([["b-per", "o", "o"]], labels(job)) == 0


def test_in_one_column_a_row_that_reads_as_the_header_is_a_row(prepare):
    assert prepare(a_csv="text\nthe cat\ntext\nthe owl\n").meta["documents"] == 3


# A leak is mended in the score.

TRAIN = [(f"the {pet} saw {number} .", pet) for number in range(20) for pet in ("cat", "dog")]
SEEN = [(f"The  {pet} saw {number}.", pet) for number in range(3) for pet in ("cat", "dog")]
NEW = [("the cat saw a hen", "cat"), ("the dog saw a hen", "cat"), ("the cat saw a fox", "dog"), ("a dog", "cat")]
LEARN = "--task custom --data task --epochs 30 --lr 3e-3 --eval-every 10"


def write_task(**splits):
    Path("task").mkdir()
    for split, table in splits.items():
        write_csv(f"task/{split}.csv", table)


def accuracy(lines):
    return 100 * sum(line["prediction"] == line["label"] for line in lines) / len(lines)


def test_the_score_that_leads_and_picks_the_weights_is_over_new_texts(tune, capsys):
    write_task(train=TRAIN, dev=SEEN + NEW, test=NEW)
    job = tune(LEARN, "--save-best")["tasks"]["custom"]
    (seed,) = job["runs"]
    lines = read_jsonl(only("out/*/*/seed1/dev.jsonl"))
    assert (job["train_rows"], job["dev_rows"], job["seen_rows"]) == (40, 4, {"dev": 6, "test": 0})
    assert job["mean"] == accuracy(lines[6:]) == max(score for _, score in seed["history"])
    assert seed["scores"]["accuracy_all_rows"] == accuracy(lines) != job["mean"]
    folder = Path("out", job["folder"])
    assert job["trivial"]["dev"]["score"] == 75 and evidence.scored_lines(folder, 1, "dev") == lines[6:]
    printed = capsys.readouterr().out
    assert f"the 4 rows whose text is not in training. Over all 10 rows it is {accuracy(lines):.2f}." in printed
    assert "custom, test: no text is in training" in printed

    again = tune("--task custom --data task --eval-only --ckpt", only("out/*/*/*/best.pt"))["tasks"]["custom"]
    assert again["runs"][0]["scores"] == seed["scores"]


def test_with_no_new_text_there_is_no_score_to_report_or_to_rank_by(tune, corpus, capsys):
    write_task(train=TRAIN, dev=SEEN)
    job = tune(LEARN)["tasks"]["custom"]
    assert job["mean"] is None and job["runs"][0]["scores"]["accuracy_all_rows"] > 50
    assert "all 6 rows have a text that is in training" in capsys.readouterr().out
    study = "--objectives mlm --sizes L1-H8-A1 --steps 1 --tasks custom --task-data task --out study --data"
    assert "every text of task/dev.csv is in training" in refused(compare.main, study, corpus)


def test_a_test_file_takes_no_row_out_of_training(read):
    short = [("ok", "ack"), ("yes", "agree"), ("no", "reject")]
    write_task(train=TRAIN + short * 10, test=[(text, "") for text, _ in short])
    assert Counter(rows(read(data="task"))) >= Counter(short * 10)


def test_questions_of_ones_own_follow_the_same_rule(tune):
    questions = [(f"q{n}", "who?", f"the cat had {n}", "cat", 4) for n in range(8)]
    Path("qa").mkdir()
    Path("qa/train.json").write_text(squad_file(questions[:6]))
    Path("qa/dev.json").write_text(squad_file(questions[5:]))
    job = tune("--task squad --data qa")["tasks"]["squad"]
    assert (job["train_rows"], job["dev_rows"], job["seen_rows"]) == (6, 2, {"dev": 1})
    assert len(read_json(only("out/*/*/*/dev.json"))) == 3 and "f1_all_rows" in job["runs"][0]["scores"]


# Raw text for a tagger.

RAW = {
    'Our (cat) said "owl".': ["Our", "(", "cat", ")", "said", '"', "owl", '"', "."],
    "cat/owl, caf\u00e9": ["cat", "/", "owl", ",", "caf\u00e9"],
    "# \u732b\u5934cat \u0939\u093f\u0902\u0926\u0940": [
        "#",
        "\u732b",
        "\u5934",
        "cat",
        "\u0939\u093f\u0902\u0926\u0940",
    ],
}


def test_a_tagger_tags_raw_text_in_a_table_or_in_lines_and_shows_the_words(tune):
    rng = random.Random(0)
    sentences = [rng.sample([*'()"/,.#', "cat", "owl", "said"], 5) for _ in range(80)]
    lines = ("".join(f"{word} {'B-PET' if word == 'cat' else 'O'}\n" for word in words) for words in sentences)
    Path("all.conll").write_text("\n".join(lines))
    tune("--task custom --data all.conll --epochs 30 --lr 3e-3 --eval-every 999 --save-best")
    tag = ["--task custom --eval-only --predictions tags.jsonl --out new --ckpt", only("out/*/*/*/best.pt"), "--data"]

    write_csv("new.csv", [(text, "") for text in [*RAW, " "]])
    Path("new.txt").write_text("\n\n".join(RAW))
    Path("one.txt").write_text(next(iter(RAW)))
    for name, count in {"new.csv": 3, "new.txt": 3, "one.txt": 1}.items():
        run(finetune.main, *tag, name)
        found = [row for row in read_jsonl("tags.jsonl") if row["prediction"]]
        assert [(row["text"], row["words"]) for row in found] == list(RAW.items())[:count]
        assert all(row["prediction"][row["words"].index("cat")] == "B-PET" for row in found)
        assert found[0]["prediction"][:4] == ["O", "O", "B-PET", "O"]

    Path("words.txt").write_text("the\ncat\n.\n\nthe\nowl\n")  # CoNLL with no tags
    Path("words.jsonl").write_text(json.dumps({"tokens": ["(cat)", "ran"]}))
    run(finetune.main, *tag, "words.txt")
    assert [row["sentence"] for row in read_jsonl("tags.jsonl")] == [1, 1, 1, 2, 2]
    run(finetune.main, *tag, "words.jsonl")
    assert list(read_jsonl("tags.jsonl")[0]) == ["tokens", "prediction", "probability"]
