"""A stored result serves only the model, the settings and the splits that made it, and is redone only with a reason."""

import json
import os
import random
import shutil
import signal
from pathlib import Path

import pytest
from helpers import CREATURES, ENDING, only, read_json, refused, run

import finetune
from support import checkpoint, identity
from support.cli import UserError

LEARNS = "--task custom --epochs 30 --lr 3e-3"


def write_split(path, count, seed, shift=0):
    """The first creature decides the label. With a `shift`, every label is wrong."""
    rng, end = random.Random(seed), ENDING[Path(path).stem]
    rows = [(rng.randrange(3), rng.choice(CREATURES[3:])) for _ in range(count)]
    lines = [
        f"the {CREATURES[pet]} saw the {other}{end},{CREATURES[(pet + shift) % 3].title()}\n" for pet, other in rows
    ]
    Path(path).write_text("text,label\n" + "".join(lines))


@pytest.fixture
def steps(monkeypatch):
    """The training steps taken. A number put into `steps.stops` sends SIGTERM after that many."""

    class Steps(list):
        stops = set()

    def counted(*arguments, step=finetune.train_step):
        step(*arguments)
        taken.append(None)
        if len(taken) in taken.stops:
            os.kill(os.getpid(), signal.SIGTERM)

    taken = Steps()
    monkeypatch.setattr(finetune, "train_step", counted)
    return taken


def table_row(printed):
    return next(line for line in printed.splitlines() if line.startswith("custom  ")).split()


def test_two_test_files_in_one_folder_each_keep_their_own_predictions(tune, pets, steps, capsys):
    shutil.copytree("pets", "other")
    write_split("other/test.csv", 6, seed=7)
    for data in ("pets", "other", "pets"):
        steps.clear()
        tune(LEARNS, f"--data {data} --predictions {data}.csv")
        rows = [line.split(",") for line in Path(f"{data}.csv").read_text().splitlines()[1:]]
        assert all(label == prediction for _, label, prediction, _ in rows)
        assert table_row(capsys.readouterr().out)[1:4] == ["test", "accuracy", "100.00"]
    assert not steps


def test_a_score_on_labels_that_were_corrected_since_is_not_averaged_in(tune, pets, capsys):
    write_split("pets/test.csv", 6, seed=1, shift=1)
    tune(LEARNS, "--data pets --seeds 1 2")
    assert table_row(capsys.readouterr().out)[1:4] == ["test", "accuracy", "0.00"]
    write_split("pets/test.csv", 6, seed=1)
    merged = tune(LEARNS, "--data pets --seeds 1")
    printed = capsys.readouterr().out
    assert table_row(printed)[1:4] == ["test", "accuracy", "100.00"] and "another test set" in printed
    assert [len(job["runs"]) for job in (merged["tasks"]["custom"], *merged["others"])] == [1, 2]


def test_a_stored_seed_on_another_test_set_is_not_averaged_in(tune, pets, capsys):
    tune("--task custom --data pets --seeds 2 1")
    job, stale = only("out/*/*/job.json"), only("out/*/*/seed2/result.json")
    job.write_text(json.dumps({key: value for key, value in read_json(job).items() if key != "splits"}))
    stale.write_text(json.dumps(read_json(stale) | {"splits": read_json(stale)["splits"] | {"test": "another"}}))
    os.utime(stale, (0, 0))
    assert [one["seed"] for one in tune("--task custom --data pets")["tasks"]["custom"]["runs"]] == [1]
    assert "finished before" in capsys.readouterr().out


def test_the_table_has_the_seeds_that_were_asked_for_and_results_json_has_all(tune, pets, capsys):
    first, *_ = tune("--task custom --data pets --seeds 1 2 3 --epochs 3 --lr 1e-2")["tasks"]["custom"]["runs"]
    capsys.readouterr()
    assert len(tune("--task custom --data pets --seeds 1 --epochs 3 --lr 1e-2")["tasks"]["custom"]["runs"]) == 3
    printed = capsys.readouterr().out
    assert table_row(printed)[3:6:2] == [f"{first['scores']['test_accuracy']:.2f}", "1"] and "3 seeds" not in printed


def test_seeds_merge_where_their_splits_match(tune, pets, capsys):
    shutil.move("pets/test.csv", "test.csv")
    tune("--task custom --data pets --seeds 1")
    shutil.move("test.csv", "pets")
    assert len(tune("--task custom --data pets --seeds 2")["tasks"]["custom"]["runs"]) == 2
    Path("pets/test.csv").unlink()
    tune("--task custom --data pets --seeds 2")
    assert "test" not in " ".join(table_row(capsys.readouterr().out))


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("--lr 1e-3", "--lr 0.001 (was 0.0012)"),
        ("--max-eval 5", "--max-eval 5 (was None), another train or dev set"),
        ("--save-best", "lacks"),
    ],
)
def test_work_is_redone_with_a_reason(tune, pets, capsys, flags, reason):
    tune("--task custom --data pets")
    printed = capsys.readouterr().out
    assert (
        "--lr 0.0012 --epochs 1.0 --batch-size 32 --dropout 0.1 --patience 5 --max-length 32 --pooling cls" in printed
    )
    assert "run again" not in printed
    tune("--task custom --data pets", flags)
    assert reason in next(line for line in capsys.readouterr().out.splitlines() if "run again" in line)


def test_a_kept_model_predicts_a_new_test_file_without_training(tune, pets, steps):
    tune("--task custom --data pets --epochs 3 --lr 1e-2 --save-best")
    write_split("pets/test.csv", 9, seed=2)
    steps.clear()
    reused = tune("--task custom --data pets --epochs 3 --lr 1e-2")["tasks"]["custom"]["runs"]
    assert not steps
    shutil.rmtree("out")
    assert reused == tune("--task custom --data pets --epochs 3 --lr 1e-2")["tasks"]["custom"]["runs"]


def test_a_stopped_seed_goes_on_though_the_test_file_has_changed(tune, pets, steps):
    steps.stops = {2}
    with pytest.raises(UserError, match="stopped at step 2"):
        tune("--task custom --data pets")
    write_split("pets/test.csv", 9, seed=2)
    tune("--task custom --data pets")
    assert len(steps) == 3


@pytest.mark.parametrize("seed", range(3))
def test_any_sequence_of_commands_reports_what_an_empty_folder_would(checkpoints, steps, capsys, seed):
    def reported(out, flags, seeds):
        capsys.readouterr()
        flags = f"--task custom --data task --epochs 2 --batch-size 4 --precision fp32 {flags} --out {out}"
        run(finetune.main, flags, f"--predictions {out}.csv --ckpt", checkpoints["mlm"], "--seeds", *seeds)
        runs = read_json(f"{out}/results.json")["tasks"]["custom"]["runs"]
        return table_row(capsys.readouterr().out), runs, Path(f"{out}.csv").read_text()

    rng = random.Random(seed)
    Path("task").mkdir()
    for split in ("train", "dev", "test"):
        write_split(f"task/{split}.csv", 12, seed=0)
    flags, seeds = "--lr 1e-2", ["1"]
    for number in range(10):
        change = rng.choice(["train", "dev", "test", "test", "flag", "seeds", "seeds", "stop"])
        if change == "flag":
            flags = rng.choice(["--lr 1e-2", "--lr 1e-2 --save-best", "--lr 3e-2", "--lr 1e-2 --pooling mean"])
        elif change == "seeds":
            seeds = rng.sample("123", rng.randint(1, 2))
        elif change == "stop":
            seeds = [str(10 + number)]
            steps.stops = {len(steps) + rng.randint(1, 6)}
            with pytest.raises(UserError, match="the same command resumes"):
                reported("shared", flags, seeds)
        else:
            write_split(f"task/{change}.csv", 12, seed=rng.randrange(2), shift=rng.randrange(2))

        row, runs, predictions = reported("shared", flags, seeds)
        merged = [str(one["seed"]) for one in runs]
        assert set(seeds) <= set(merged)
        assert runs == reported(f"empty{number}", flags, merged)[1]
        assert (row, predictions) == reported(f"empty{number}", flags, seeds)[::2]


def test_a_result_of_another_version_is_redone_with_that_reason_and_kept(tune, pets, monkeypatch, capsys):
    for _ in range(2):
        earlier = tune("--task custom --data pets")["tasks"]["custom"]
    assert "finished before" in capsys.readouterr().out
    monkeypatch.setitem(identity.VERSIONS, "fine-tuning", "later")
    merged = tune("--task custom --data pets")
    assert "another version" in capsys.readouterr().out
    assert merged["others"] == [earlier] and merged["tasks"]["custom"]["code"] == {"version": "later"}


# Lost work.


def test_another_programs_results_json_stays(checkpoints, pets):
    Path("pets/results.json").write_text('{"accuracy": 0.9}')
    assert "no earlier output" in refused(
        finetune.main, "--task custom --data pets --out pets --ckpt", checkpoints["mlm"]
    )
    assert read_json("pets/results.json") == {"accuracy": 0.9}


@pytest.mark.parametrize("fault", ["signal while predicting", "full disk"])
def test_what_fails_after_the_last_step_costs_no_training(tune, pets, steps, monkeypatch, fault):
    def signalled(network, job, split, runtime, predict=finetune.predict):
        if split == "test":
            os.kill(os.getpid(), signal.SIGTERM)
        return predict(network, job, split, runtime)

    def unwritable(path, content):
        raise UserError(f"could not write {path}")

    flags = "--task custom --data pets --epochs 3 --lr 1e-2 --save-best"
    unbroken = tune(flags)["tasks"]["custom"]["runs"]
    shutil.rmtree("out")
    with monkeypatch.context() as patch, pytest.raises(UserError, match="saved, so the same command resumes"):
        patch.setattr(*(checkpoint, "write", unwritable) if fault == "full disk" else (finetune, "predict", signalled))
        tune(flags)
    steps.clear()
    assert tune(flags)["tasks"]["custom"]["runs"] == unbroken and not steps
    assert [path.name for path in Path("out").rglob("*.pt")] == ["best.pt"]
