"""--folds and --dev-from-train."""

import random
from collections import Counter
from pathlib import Path

import pytest
from helpers import CREATURES, labelled, only, read_jsonl

from extras.finetuning import seeds
from extras.readers.own_task.splits import folds_of
from support.cli import UserError
from support.examples import Example


@pytest.fixture
def seen(monkeypatch):
    """The examples of each training, by split."""
    jobs, build = [], seeds.build
    monkeypatch.setattr(seeds, "build", lambda job: jobs.append(job.examples) or build(job))
    return jobs


def test_folds_are_stratified_and_keep_equal_texts_together():
    examples = [Example(str(n), f"text {n // 2}", None, int(n >= 80)) for n in range(100)]
    folds = folds_of(examples, 5)
    assert Counter((folds[one.id], one.label) for one in examples) == {
        (fold, label): count for fold in range(5) for label, count in enumerate([16, 4])
    }
    assert all(folds[str(n)] == folds[str(n + 1)] for n in range(0, 100, 2))


def test_every_row_is_predicted_by_the_fold_that_held_it_out(tune, seen, capsys):
    rng = random.Random(0)
    pets = [rng.choice(CREATURES[:2]) for _ in range(45)]
    Path("all.csv").write_text("text,label\n" + "".join(f"{pet} {n},{pet}\n" for n, pet in enumerate(pets)))
    flags = "--task custom --data all.csv --folds 3 --epochs 25 --lr 3e-3 --predictions new.jsonl"
    job = tune(flags)["tasks"]["custom"]
    rows = read_jsonl("new.jsonl")
    assert [row["label"] for row in rows] == pets and job["dev_rows"] == 45
    assert job["mean"] == pytest.approx(100 * sum(row["prediction"] == row["label"] for row in rows) / 45)
    assert job["mean"] > 90 and capsys.readouterr().out.count(": dev ") == 3
    assert sorted(one for fold in seen for one in fold["dev"]) == sorted(seen[0]["dev"] + seen[0]["train"])
    assert all(len(fold["train"]) == 30 and not set(fold["train"]) & set(fold["dev"]) for fold in seen)
    assert tune(flags)["tasks"]["custom"]["mean"] == job["mean"] and len(seen) == 3


def test_a_stopped_cross_validation_keeps_its_finished_folds(tune, monkeypatch, capsys):
    Path("all.tsv").write_text(labelled(*"ab" * 10))
    tune("--task custom --data all.tsv --folds 2")
    Path("out").rename("whole")
    trained = seeds.trained

    def only_the_first(job, seed, folder, runtime):
        return 1 / 0 if folder.name == "fold2" else trained(job, seed, folder, runtime)

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(seeds, "trained", only_the_first)
        tune("--task custom --data all.tsv --folds 2")
    tune("--task custom --data all.tsv --folds 2")
    assert capsys.readouterr().out.count("trained before") == 1
    assert only("out/*/*/seed1/dev.jsonl").read_text() == only("whole/*/*/seed1/dev.jsonl").read_text()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--data pets --folds 3", "no dev or test set"),
        ("--data pets/train.csv --folds 3 --save-best", "no single model"),
        ("--data pets/train.csv --folds 99", "lower --folds"),
        ("--data pets --dev-from-train --predictions a.csv", "cannot go with"),
    ],
)
def test_what_cannot_be_resampled_is_refused(tune, pets, seen, flags, message):
    with pytest.raises(UserError, match=message):
        tune("--task custom", flags)
    assert not seen


@pytest.mark.parametrize("task", ["mnli", "squad", "custom"])
def test_a_slice_of_train_stands_in_for_dev(tune, glue, pets, seen, task):
    for flag in ("", "--dev-from-train"):
        tune("--max-length 48 --task", task, flag, "--data", pets if task == "custom" else glue)
    whole, sliced = ({split: {one[:3] for one in examples} for split, examples in job.items()} for job in seen)
    assert sliced.keys() == {"train", "dev"} and sliced["dev"] and sliced["train"] | sliced["dev"] <= whole["train"]
    assert not {one[1:] for one in sliced["train"]} & {one[1:] for one in sliced["dev"]}
