import shutil
import signal
import time
from pathlib import Path

import pytest
import torch
from helpers import (
    SMALL,
    assert_same_weights,
    days,
    interrupt,
    load,
    log_of,
    refused,
    run,
    untimed,
)

import data
import train
from extras import checkpoints as models
from support import identity
from support.budget import Budget, Progress
from support.cli import UserError


def test_a_run_writes_its_day_files_and_its_log(pretrain, capsys):
    folder = pretrain("run", "--steps 12 --log-every 5")
    assert days(folder) == {"day1.pt": 3, "day2.pt": 5, "day3.pt": 8, "day4.pt": 10, "day5.pt": 12}
    log, last = log_of(folder), load(folder / "day5.pt")
    assert [line["step"] for line in log if "loss" in line] == [5, 10, 12]
    assert all(line.keys() >= {"step", "epoch", "tokens", "seconds"} for line in log)
    assert log[-1].keys() >= {"loss", "lr", "grad_norm", "tokens_per_second", "val_loss", "val_accuracy", "val_recall"}
    assert last.keys() >= {"format", "model", "architecture", "tokenizer", "settings", "epoch", "tokens", "hardware"}
    assert "resume" not in last and not last["rehearsal"]
    assert "the step limit (12) will end the run" in capsys.readouterr().out


def test_the_plateau_is_announced_only_as_bert_begins_from_random_weights(pretrain, at_step, checkpoints, capsys):
    def is_announced(out, flags=""):
        pretrain(out, f"--steps 24 {flags}")
        return "a flat loss is normal" in capsys.readouterr().out

    assert not is_announced("fast", "--recipe fast")
    assert not is_announced("init", f"--init {checkpoints['mlm']} --size L2-H32-A2")
    at_step([12], interrupt)
    assert is_announced("fresh")
    assert not is_announced("fresh")  # which resumes
    assert not is_announced("longer", "--continue-from fresh/day5.pt")


def test_a_step_that_crosses_days_writes_them_all(pretrain):
    assert list(days(pretrain("steps", "--steps 2")).values()) == [1, 1, 2, 2, 2]
    assert list(days(pretrain("time", "--day-length 0.000001s")).values()) == [1] * 5


def test_time_spent_stopped_evaluating_or_suspended_does_not_count(pretrain, at_step, monkeypatch):
    lost, real = [0.0], time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: real() + sum(lost))
    evaluate = train.evaluate
    monkeypatch.setattr(train, "evaluate", lambda *arguments: lost.append(1000) or evaluate(*arguments))
    at_step([3], lambda network: lost.append(1000) or interrupt(network, signal.SIGCONT))
    at_step([5], interrupt)
    pretrain("run")
    lost.append(1000)
    seconds = [line["seconds"] for line in log_of(pretrain("run"))]
    assert len(seconds) == 12 and seconds == sorted(seconds) and seconds[-1] < 1000


# Resuming.


@pytest.mark.workers
@pytest.mark.parametrize(
    ("flags", "number"),
    [("--steps 12", signal.SIGTERM), ("--steps 12", signal.SIGINT), ("--steps 12 --batch-size 200", signal.SIGTERM)],
    ids=["in an epoch", "by Ctrl-C", "across epochs"],
)
def test_an_interrupted_run_equals_an_unbroken_one(pretrain, at_step, flags, number):
    whole = pretrain("whole", flags)
    at_step([5], lambda network: interrupt(network, number))
    assert load(pretrain("broken", flags) / "last.pt")["step"] == 5 and not Path("broken/day5.pt").exists()
    broken = pretrain("broken", flags)
    assert_same_weights(whole / "day5.pt", broken / "day5.pt")
    assert untimed(log_of(whole)) == untimed(log_of(broken))
    assert (log_of(whole)[-1]["epoch"] > 2) == ("200" in flags)


def test_exit_after_changes_nothing_and_a_finished_run_trains_no_further(pretrain):
    assert load(pretrain("parts", "--steps 12 --exit-after 0.001s") / "last.pt")["step"] == 1
    assert_same_weights(pretrain("parts") / "day5.pt", pretrain("whole") / "day5.pt")
    before = {path: path.read_bytes() for path in Path("parts").iterdir()}
    assert {path: path.read_bytes() for path in pretrain("parts").iterdir()} == before


def test_a_run_resumes_on_other_ranks_and_under_another_precision(pretrain):
    flags = "--steps 6 --dropout 0"
    whole = log_of(pretrain("whole", flags))
    pretrain("two", flags + " --exit-after 0.001s", ranks=2)
    for name, ranks, precision in [("one", 1, "fp32"), ("four", 4, "fp32"), ("bf16", 1, "bf16"), ("fp16", 1, "fp16")]:
        shutil.copytree("two", name)
        log = log_of(pretrain(name, f"{flags} --precision {precision}", ranks))
        assert [(line["tokens"], line["lr"]) for line in log] == [(line["tokens"], line["lr"]) for line in whole]
        assert log[-1]["val_loss"] == pytest.approx(whole[-1]["val_loss"], rel=1e-5 if precision == "fp32" else 0.1)


def test_other_settings_are_refused_by_name_and_another_version_is_noted(pretrain, corpus, monkeypatch, capsys):
    pretrain("run", "--steps 12 --exit-after 0.001s")
    Path("other.txt").write_text("Some other text. " * 200)
    run(data.main, "other.txt --tokenizer train")
    Path("stop.txt").write_text("cat\n")
    for flags, name in {
        "--objective mlm": "--objective mlm (was shuffle_random)",
        "--size tiny": "--size",
        "--steps 13": "--steps",
        "--data corpora/other": "another corpus (--data), another tokenizer",
        "--stop-words stop.txt": "--stop-words",
    }.items():
        assert name in refused(train.main, SMALL, "--data", corpus, "--out run --steps 12", flags)

    monkeypatch.setitem(identity.VERSIONS, "pretraining", "later")
    shutil.copytree(corpus, "moved")
    assert len(days(pretrain("run", "--steps 12 --data moved"))) == 5
    assert "another version" in capsys.readouterr().err


def test_init_starts_from_old_weights(pretrain, checkpoints, corpus):
    old = checkpoints["mlm"]
    assert_same_weights(pretrain("same", f"--objective mlm --steps 1 --lr 1e-9 --init {old}") / "day5.pt", old, 1e-8)
    new = load(pretrain("new", f"--steps 1 --lr 1e-9 --init {old}") / "day5.pt")["model"]
    torch.testing.assert_close(new["encoder.tokens.weight"], load(old)["model"]["encoder.tokens.weight"])
    assert "another tokenizer" in refused(train.main, "--data sample --init", old)
    assert "--seq-len" in refused(train.main, "--seq-len 600 --data", corpus, "--init", old)


@pytest.mark.parametrize("failing_save", [2, 3, 4], ids=["day1.pt", "last.pt", "day2.pt"])
def test_a_full_disk_loses_nothing(pretrain, monkeypatch, failing_save):
    save, calls = torch.save, []

    def save_until_full(contents, file):
        calls.append(None)
        if len(calls) == failing_save:
            file.write(b"PK")
            raise RuntimeError("unexpected pos 64 vs 0")
        save(contents, file)

    monkeypatch.setattr(torch, "save", save_until_full)
    with pytest.raises(UserError, match="could not write"):
        pretrain("run")
    assert all(models.read(path) for path in Path("run").glob("*.pt")) and not list(Path("run").glob(".*.tmp"))
    resumed, whole = pretrain("run"), pretrain("whole")
    assert days(resumed) == days(whole) and untimed(log_of(resumed)) == untimed(log_of(whole))
    assert_same_weights(resumed / "day5.pt", whole / "day5.pt")


def test_folders_that_cannot_be_used_fail_before_the_first_step(pretrain, at_step):
    (pretrain("done") / "last.pt").unlink()
    at_step([1], lambda network: pytest.fail("it trained"))
    Path("file").touch()
    Path("model").mkdir()
    Path("model/config.json").write_text("{}")
    for out, message in {"file/run": "cannot write", "done": "no last.pt", "model": "another program's"}.items():
        with pytest.raises(UserError, match=message):
            pretrain(out)
    with pytest.raises(UserError, match="too few for a step"):
        pretrain("run", "--batch-size 5000")


def test_tensorboard_holds_the_log(pretrain):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    folder = pretrain("run", "--steps 3 --tensorboard")
    events = EventAccumulator(str(folder / "tensorboard")).Reload().Scalars("loss")
    assert [event.value for event in events] == pytest.approx([line["loss"] for line in log_of(folder)])


def test_the_forecast_leaves_out_the_slow_first_steps():
    warmed_up, done = Progress(step=3, seconds=10.0), Progress(step=10, seconds=17.0)  # then a second a step
    assert Budget(1000, 100.0, 5).forecast(warmed_up, done).endswith("at about step 93")
    assert Budget(50, 100.0, 5).forecast(warmed_up, done).endswith("after about 57s")
