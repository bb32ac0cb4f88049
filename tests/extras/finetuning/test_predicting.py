import csv
from pathlib import Path

import pytest
from helpers import only, read_json

from support.cli import UserError


def table_at(path):
    with open(path, newline="", encoding="utf-8-sig") as file:
        return list(csv.reader(file))


@pytest.fixture
def label(tune, pets):
    """Label a file with a model of the pets."""
    tune("--task custom --data pets --epochs 30 --lr 3e-3 --save-best")
    best = only("out/*/*/*/best.pt")

    def label(content, flags="--predictions labelled.csv"):
        Path("new.csv").write_text(content)
        tune("--task custom --data new.csv --eval-only --out new --ckpt", best, flags)

    return label


def test_every_input_row_comes_back_with_its_columns_and_formulas_stay_text(label, capsys):
    label(
        'id,text,prediction\n007,the hen saw the owl,-3\n,,\n=1+1,"the cat saw the bee",@old\n'
        "9,the dog saw the fox,caf\u00e9\n"
    )
    header, *rows = table_at("labelled.csv")
    assert header == ["id", "text", "prediction", "prediction_2", "probability"]
    assert [row[:4] for row in rows] == [
        ["007", "the hen saw the owl", "-3", "Hen"],
        ["", "", "", ""],
        ["'=1+1", "the cat saw the bee", "'@old", "Cat"],
        ["9", "the dog saw the fox", "caf\u00e9", "Dog"],
    ]
    assert 0.5 < float(rows[0][4]) <= 1 and "new.csv: labelled.csv" in capsys.readouterr().out

    for path, message in {"new.csv": "one of the task's own files", "a.xlsx": "ends in .csv"}.items():
        with pytest.raises(UserError, match=message):
            label("text\nthe cat\n", f"--predictions {path}")
    assert Path("new.csv").read_text() == "text\nthe cat\n"
    with pytest.raises(UserError, match="trained on single texts, and new.csv has pairs"):
        label("text,text2\nthe cat,the owl\n")


def test_a_model_of_pairs_refuses_single_texts(tune):
    Path("pairs.csv").write_text("text,text2,label\n" + "".join(f"a{n},b,{n % 2}\n" for n in range(20)))
    Path("new.csv").write_text("text\na\n")
    tune("--task custom --data pairs.csv --save-best")
    with pytest.raises(UserError, match="trained on pairs of texts, and new.csv has one"):
        tune("--task custom --data new.csv --eval-only --ckpt", only("out/*/*/*/best.pt"))


def test_kaggles_train_and_test(tune, capsys):
    Path("train.csv").write_text("id,tweet,target\n" + "".join(f"{n},word {n},{n % 2}\n" for n in range(40)))
    Path("test.csv").write_text("id,tweet\n91,a\n92,b\n")
    task = tune("--task custom --data . --text-column tweet --label-column target --seeds 1 2")["tasks"]["custom"]
    assert (task["train_rows"], task["dev_rows"]) == (36, 4)
    assert sorted(row % 2 for row in read_json(only("out/*/*/split.json"))["dev_rows"]) == [0, 0, 1, 1]
    path = only("out/*/*/predictions.csv")
    assert [row[:2] for row in table_at(path)] == [["id", "tweet"], ["91", "a"], ["92", "b"]]
    assert str(path) in capsys.readouterr().out


def test_held_out_rows_are_the_recorded_ones(tune):
    Path("all.csv").write_text("text,label\n,\n" + "".join(f"row {n},{n % 2}\n" for n in range(1, 41)))
    tune("--task custom --data all.csv --predictions dev.csv")
    recorded = read_json(only("out/*/*/split.json"))["dev_rows"]
    assert [row[0] for row in table_at("dev.csv")[1:]] == [f"row {place}" for place in recorded]


def test_a_conll_file_comes_back_a_word_a_row(tune):
    for split in ("train", "dev"):
        Path(f"{split}.conll").write_text("the O\ncat B-PET\n\nowl O\n")
    tune("--task custom --data . --predictions words.csv")
    header, *rows = table_at("words.csv")
    assert header == ["sentence", "1", "2", "prediction", "probability"]
    assert [row[:3] for row in rows] == [["1", "the", "O"], ["1", "cat", "B-PET"], ["2", "owl", "O"]]


@pytest.mark.parametrize(
    ("task", "columns", "rows"), [("rte", "sentence1 sentence2 label", 20), ("squad", "id question context", 12)]
)
def test_published_tasks_have_predictions_too(tune, glue, task, columns, rows):
    tune(f"--task {task} --predictions dev.csv --data", glue)
    header, *found = table_at("dev.csv")
    assert header[:4] == [*columns.split(), "prediction"] and len(found) == rows


@pytest.mark.parametrize("name", ["pets/train.csv", "link.csv", "hard.csv", "notes.csv", "theirs.csv", "notes.jsonl"])
def test_predictions_replace_no_file_but_earlier_predictions(tune, pets, name):
    Path("pets/train.csv").write_text("text,label,prediction,probability\n" + "a,b,c,1\nd,e,f,1\n")
    Path("link.csv").symlink_to("pets/train.csv")
    Path("hard.csv").hardlink_to("pets/train.csv")
    Path("notes.csv").write_text("text,prediction,probability,is it right\na,b,1,yes\n")
    Path("theirs.csv").write_text("id,prediction\n1,a\n")
    Path("notes.jsonl").write_text('{"text": "a", "label": "b"}\n')
    Path("small.csv").write_text("text,label\n" + "".join(f"a{n},{n % 2}\n" for n in range(20)))
    tune("--task custom --data small.csv --save-best")
    Path("pets/dev.csv").write_text("text\nthe cat\n")
    Path("pets/test.csv").unlink()
    before = Path(name).read_text()
    with pytest.raises(UserError, match="one of the task's own files|no earlier output"):
        tune(f"--task custom --data pets --eval-only --predictions {name} --ckpt", only("out/*/*/*/best.pt"))
    assert Path(name).read_text() == before


@pytest.mark.parametrize(("task", "ending"), [("rte", "csv"), ("rte", "jsonl"), ("stsb", "tsv"), ("squad", "jsonl")])
def test_earlier_predictions_are_replaced_and_glues_test_file_is_not(tune, glue, task, ending):
    for seed in (1, 2):
        tune(f"--task {task} --seeds {seed} --max-train 8 --predictions mine.{ending} --data", glue)
    with pytest.raises(UserError, match="one of the task's own files"):
        tune("--task rte --data", glue, "--predictions", glue / "RTE/test.tsv")
