import dataclasses
import json
import math
import os
import random
import shutil
import signal
import time
from pathlib import Path

import pytest
import torch
import transformers
from helpers import (
    ROOT,
    assert_same_weights,
    load,
    log_of,
    python,
    read_json,
    refused,
    run,
    torchrun,
    untimed,
)

import data
import train
from extras.encoders import ENCODERS
from extras.systems import SYSTEMS
from objectives import IGNORE, OBJECTIVES
from support import checkpoint, runtime
from support.cli import UserError
from support.optimizer import Optimizer
from support.pretraining import run_folder
from support.pretraining.budget import Progress
from support.runtime import Runtime, seed_of

SMALL = "--size L2-H32-A2 --seq-len 32 --batch-size 8 --lr 1e-3 --precision fp32 --device cpu --log-every 1"


@pytest.fixture
def pretrain(corpus):
    def pretrain(out, flags="--steps 12", ranks=1):
        arguments = (SMALL, "--data", corpus, "--out", out, flags)
        run(train.main, *arguments) if ranks == 1 else torchrun(ranks, *arguments)
        return Path(out)

    return pretrain


@pytest.fixture
def at_step(monkeypatch):
    """Call `action(network)` before the given steps of this process, counted from 1 over all runs."""

    def at_step(steps, action):
        step, taken = train.train_step, []

        def hooked(loss_of, *rest):
            taken.append(None)
            if len(taken) in steps:
                action(loss_of.network)
            return step(loss_of, *rest)

        monkeypatch.setattr(train, "train_step", hooked)

    return at_step


def interrupt(network, number=signal.SIGTERM):
    os.kill(os.getpid(), number)


def days(folder):
    return {path.name: load(path)["step"] for path in sorted(folder.glob("day*.pt"))}


# Learning.


@pytest.fixture(scope="module")
def cycles(tmp_path_factory):
    """Each row runs through one cycle of words from a random start, so a word's position alone says little."""
    folder, cycle = tmp_path_factory.mktemp("cycles"), "the cat 12 of dog ; owl 7".split()
    rows = [
        " ".join(cycle[(start + i) % 8] for i in range(12))
        for start in random.Random(0).choices(range(8), weights=[8, 7, 6, 5, 4, 3, 2, 1], k=800)
    ]
    (folder / "text.txt").write_text("\n".join(rows))
    (folder / "vocab.txt").write_text("\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *cycle]))
    run(data.main, folder / "text.txt", "--split-on line --tokenizer", folder / "vocab.txt", "--out", folder / "corpus")
    return folder / "corpus"


@pytest.mark.parametrize("name", OBJECTIVES)
def test_every_objective_learns_to_use_context(pretrain, cycles, name):
    flags = f"--objective {name} --steps 900 --size L1-H64-A4 --batch-size 32 --lr 2e-3 --dropout 0"
    folder = pretrain("run", flags + f" --log-every 900 --eval-every 900 --data {cycles}")

    # The floor for any model that sees a token and its position but not its neighbours, measured on many corruptions.
    settings = train.Settings(**read_json(folder / "config.json")["settings"])
    session = train.set_up(settings, data.Corpus(cycles), None, Runtime("cpu"))
    batch = session.task.batch(session.rows, session.rows.for_step(0, 4000, seed=0), torch.Generator())
    scored = batch.labels != IGNORE

    def entropy(values):
        return torch.special.entr(values.unique(return_counts=True)[1] / len(values)).sum()

    seen = (100 * batch.ids + torch.arange(batch.ids.size(1)))[scored]
    floor = entropy(10_000 * seen + batch.labels[scored]) - entropy(seen)
    session.network.load_state_dict(load(folder / "day5.pt")["model"])
    assert (
        train.evaluate(dataclasses.replace(session, held_out=batch), Runtime("cpu", "fp32"))["val_loss"] < 0.7 * floor
    )


# Ranks and micro-batches.


def test_micro_batches_and_ranks_give_one_gradient_and_the_same_weights(pretrain):
    flags = "--objective mlm --dropout 0 --seq-len 128 --steps 5"  # rows of 10 to 128 tokens
    whole = pretrain("whole", flags)
    for other in (
        pretrain("micro", flags + " --micro-batch-size 2"),
        pretrain("ranks", flags + " --micro-batch-size 3", 2),
    ):
        assert_same_weights(whole / "day5.pt", other / "day5.pt", 1e-5)
        for ours, theirs in zip(untimed(log_of(whole)), untimed(log_of(other)), strict=True):
            assert ours == pytest.approx(theirs, rel=1e-5)

    flags += " --steps 1"  # after one step, Adam's first moment is a tenth of the gradient
    gradients = [
        [10 * state["exp_avg"] for state in load(folder / "last.pt")["resume"]["optimizer"]["adam"].values()]
        for folder in (pretrain("a", flags), pretrain("b", flags + " --micro-batch-size 2"), pretrain("c", flags, 2))
    ]
    for other in gradients[1:]:
        torch.testing.assert_close(gradients[0], other, atol=1e-5, rtol=0)


def test_seven_rows_on_two_ranks_and_steps_with_nothing_to_score(pretrain, corpus):
    shutil.copytree(corpus, "seven")
    documents = data.Corpus(corpus).documents.tolist()
    meta = {"held_out": [[0, documents[7]]], "fingerprint": "seven"}
    Path("seven/meta.json").write_text(json.dumps(read_json("seven/meta.json") | meta))
    flags = "--objective mlm --data seven --seq-len 128 --batch-size 7 --micro-batch-size 3 --rate 0.002 --steps 12"
    log = log_of(pretrain("run", flags, ranks=2))
    assert log[-1]["val_rows"] == 7 and log[-1]["skipped_steps"] == 0
    assert {line["loss"] == 0 for line in log} == {True, False}
    assert all(weight.isfinite().all() for weight in load("run/day5.pt")["model"].values())


@pytest.mark.parametrize("name", [*OBJECTIVES, *SYSTEMS])
@pytest.mark.parametrize("arch", ENCODERS)
@pytest.mark.parametrize("rate", [1e-9, 0.5])
def test_every_parameter_gets_a_gradient(corpus, checkpoints, name, arch, rate):
    teacher = str(checkpoints["mlm"]) if name == "distill" else None
    settings = train.Settings(name, "L2-H32-A2", batch_size=4, seq_len=32, rate=rate, arch=arch, teacher=teacher)
    session = train.set_up(settings, data.Corpus(corpus), None, Runtime("cpu"))
    session.task.loss(session.network, session.held_out, session.held_out, Runtime("cpu"))[0].backward()
    assert all(p.grad is not None and p.grad.isfinite().all() for p in session.network.parameters())


def test_dropout_differs_by_rank_and_seed(pretrain, monkeypatch):
    seeds, real = [], torch.manual_seed
    monkeypatch.setattr(torch, "manual_seed", lambda seed: seeds.append(seed) or real(seed))
    pretrain("run", "--steps 2")
    assert seeds[1:] == [seed_of(1, "dropout", step, 0) for step in range(2)]
    assert len({seed_of(seed, "dropout", step, rank) for seed in (1, 2) for step in (0, 1) for rank in (0, 1)}) == 8


def test_evaluating_more_often_changes_no_weight(pretrain):
    assert_same_weights(pretrain("a") / "day5.pt", pretrain("b", "--steps 12 --eval-every 1") / "day5.pt")


# The budget.


def test_the_papers_settings():
    for flags, expected in [
        ({"objective": "shuffle", "size": "base"}, (1e-5, 32, 10)),
        ({"objective": "first_char", "size": "L12-H768-A12"}, (5e-5, 32, 10)),
        ({"objective": "first_char", "size": "medium"}, (1e-4, 64, 10)),
        ({}, (5e-5, 64, 15)),
    ]:
        settings = train.settle({"data": "corpus", **flags}, None)
        assert (settings.lr, settings.batch_size, settings.epochs) == expected
        assert train.Budget.of(settings, 6400).seconds == 5 * 86400
    assert settings.out == "runs/shuffle_random-small-corpus-seed1"
    assert train.Budget.of(train.settle({"data": "corpus", "steps": 10**7}, None), 64) == train.Budget(
        10**7, math.inf, 5
    )


@pytest.mark.parametrize(("steps", "warm_up"), [(1_000_000, 10_000), (10_000, 600)])
def test_the_schedule_is_the_usual_linear_one(steps, warm_up):
    optimizer = torch.optim.SGD([torch.zeros(1)])
    theirs = transformers.get_linear_schedule_with_warmup(optimizer, warm_up, steps).lr_lambdas[0]
    by_steps, by_time = train.Budget(steps, math.inf, 5), train.Budget(100 * steps, 2.0 * steps, 5)
    for step in range(0, steps, steps // 500):
        timed = Progress(step, seconds=2.0 * step)
        assert train.schedule(Progress(step), by_steps) == pytest.approx(theirs(step), abs=1.01 / warm_up)
        assert train.schedule(timed, by_time) == pytest.approx(theirs(step), abs=1.01 / warm_up)


def test_the_run_folder(pretrain, capsys):
    folder = pretrain("run", "--steps 12 --log-every 5")
    assert days(folder) == {"day1.pt": 3, "day2.pt": 5, "day3.pt": 8, "day4.pt": 10, "day5.pt": 12}
    log, last = log_of(folder), load(folder / "day5.pt")
    assert [line["step"] for line in log if "loss" in line] == [5, 10, 12]
    assert all(line.keys() >= {"step", "epoch", "tokens", "seconds"} for line in log)
    assert log[-1].keys() >= {"loss", "lr", "grad_norm", "tokens_per_second", "val_loss", "val_accuracy", "val_recall"}
    assert last.keys() >= {"format", "model", "architecture", "tokenizer", "settings", "epoch", "tokens", "hardware"}
    assert "resume" not in last and not last["rehearsal"]
    assert "the step limit (12) will end the run" in capsys.readouterr().out


def test_a_step_that_crosses_days_writes_them_all(pretrain):
    assert list(days(pretrain("steps", "--steps 2")).values()) == [1, 1, 2, 2, 2]
    assert list(days(pretrain("time", "--day-length 0.000001s")).values()) == [1] * 5


def test_time_spent_stopped_evaluating_or_suspended_does_not_count(pretrain, at_step, monkeypatch):
    lost, real = [0.0], time.monotonic
    monkeypatch.setattr(runtime.time, "monotonic", lambda: real() + sum(lost))
    evaluate = train.evaluate
    monkeypatch.setattr(train, "evaluate", lambda *arguments: lost.append(1000) or evaluate(*arguments))
    at_step([3], lambda network: lost.append(1000) or interrupt(network, signal.SIGCONT))
    at_step([5], interrupt)
    pretrain("run")
    lost.append(1000)
    seconds = [line["seconds"] for line in log_of(pretrain("run"))]
    assert len(seconds) == 12 and seconds == sorted(seconds) and seconds[-1] < 1000


def test_a_rehearsal_says_so_and_needs_no_network():
    done = python(
        ROOT / "train.py", "--size L1-H16-A1 --day-length 0.1s --data sample", env={**os.environ, "HF_HUB_OFFLINE": "1"}
    )
    first = done.stdout.splitlines()[0]
    assert done.returncode == 0 and "rehearsal" in first and "python data.py wikibooks" in first
    assert load("runs/shuffle_random-L1-H16-A1-sample-seed1/day5.pt")["rehearsal"]
    assert train.settle({}, None).data == "sample"
    assert "--data" in refused(train.main, "--days 1")
    Path("corpora/wikibooks").mkdir(parents=True)
    assert train.settle({}, None).data == "corpora/wikibooks"


def test_training_imports_neither_datasets_nor_nltk(corpus):
    Path("check.py").write_text("import sys, train; train.main(sys.argv[1:]); print(*sys.modules)")
    done = python("check.py", SMALL, "--steps 1 --data", corpus, env={**os.environ, "PYTHONPATH": str(ROOT)})
    assert done.returncode == 0 and not {"datasets", "nltk", "transformers"} & set(done.stdout.split())


# Resuming.


@pytest.mark.parametrize("flags", ["--steps 12", "--steps 12 --batch-size 200"], ids=["in an epoch", "across epochs"])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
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


def test_other_settings_are_refused_by_name_and_other_code_is_noted(pretrain, corpus, monkeypatch, capsys):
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

    monkeypatch.setattr(run_folder, "CODE", "changed")
    shutil.copytree(corpus, "moved")
    assert len(days(pretrain("run", "--steps 12 --data moved"))) == 5
    assert "objectives.py has changed" in capsys.readouterr().err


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
    assert all(checkpoint.read(path) for path in Path("run").glob("*.pt")) and not list(Path("run").glob(".*.tmp"))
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


# Non-finite gradients and precision.


def poison(network):
    handle = network.output.bias.register_hook(lambda gradient: handle.remove() or gradient * math.nan)


def test_one_non_finite_gradient_is_skipped_and_counted(pretrain, at_step):
    at_step([3], poison)
    log = log_of(pretrain("run"))
    assert [line["skipped_steps"] for line in log] == [0] * 2 + [1] * 10 and log[2]["grad_norm"] is None
    assert len(days(Path("run"))) == 5 and math.isfinite(log[-1]["val_loss"])


@pytest.mark.parametrize("steps", [12, 100])
def test_a_run_of_them_stops_and_keeps_the_last_good_checkpoint(pretrain, at_step, steps):
    at_step(range(7, 100), poison)
    with pytest.raises(UserError, match="steps in a row had non-finite"):
        pretrain("run", f"--steps {steps} --save-every 0.000001s")
    assert load("run/last.pt")["step"] == 6 and not Path("run/day5.pt").exists()


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_the_update_equals_plain_clipping_and_adamw(fused, precision):
    ours, theirs = torch.nn.Linear(4, 3), torch.nn.Linear(4, 3)
    theirs.load_state_dict(ours.state_dict())
    optimizer = Optimizer(ours, 0.1, precision)
    optimizer.fused = fused
    plain = torch.optim.AdamW(
        [{"params": [theirs.weight]}, {"params": [theirs.bias], "weight_decay": 0}], 0.01, weight_decay=0.1
    )
    for size in (100, 0.01, math.nan, 3):
        x = size * torch.randn(5, 4)
        optimizer.backward(size * ours(x).square().mean())
        norm = optimizer.step(0.01)
        if not math.isnan(size):
            (size * theirs(x).square().mean()).backward()
            torch.testing.assert_close(norm, torch.nn.utils.clip_grad_norm_(theirs.parameters(), 1.0))
            plain.step()
            plain.zero_grad()
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_the_fp16_scale_has_a_floor():
    network = torch.nn.Linear(1, 1)
    optimizer = Optimizer(network, 0.0, "fp16")
    for x in [math.inf] * 200 + [1.0]:
        optimizer.backward(network(torch.tensor([x])).sum())
        optimizer.step(0.1)
    assert (optimizer.scale, optimizer.skipped, optimizer.bad) == (1, 200, 0) and network.weight.isfinite()


def test_running_out_of_memory_names_the_flag(corpus):
    done = python(ROOT / "train.py", "--size L1-H10000000000000-A1 --data", corpus)
    assert done.returncode == 1 and len(done.stderr.splitlines()) == 1 and "--micro-batch-size" in done.stderr


def test_tensorboard_holds_the_log(pretrain):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    folder = pretrain("run", "--steps 3 --tensorboard")
    events = EventAccumulator(str(folder / "tensorboard")).Reload().Scalars("loss")
    assert [event.value for event in events] == pytest.approx([line["loss"] for line in log_of(folder)])
