import os
import random
import signal
import sys
import time
from pathlib import Path

import pytest
from helpers import assert_same_weights, load, only, read_json, run

import finetune
from support import seed_state
from support.cli import UserError

pytestmark = pytest.mark.workers
FLAGS = "--task custom --data pets --seeds 1 --epochs 10 --lr 1e-2 --eval-every 2 --save-best --precision fp32"


class Killed(BaseException):
    pass


def kill():
    raise Killed


def terminate():
    os.kill(os.getpid(), signal.SIGTERM)


@pytest.mark.parametrize("stop", [terminate, kill])
@pytest.mark.parametrize("seed", range(3))
def test_stopped_at_random_steps_it_ends_as_the_unbroken_one(checkpoints, pets, monkeypatch, stop, seed):
    def tune(out):
        run(finetune.main, FLAGS, "--ckpt", checkpoints["mlm"], "--out", out)
        return read_json(only(f"{out}/*/*/seed1/result.json"))

    unbroken = tune("unbroken")
    steps = unbroken["history"][-1][0]
    stops = random.Random(seed).sample(range(1, steps), 2) + [steps] * (seed == 0)
    train_step, taken = finetune.train_step, []

    def stopping(*arguments):
        train_step(*arguments)
        taken.append(None)
        if len(taken) in stops:
            stop()

    monkeypatch.setattr(finetune, "train_step", stopping)
    monkeypatch.setattr(seed_state, "SAVE_EVERY", -1 if stop is kill else 300)
    for _ in stops:
        with pytest.raises((UserError, Killed)) as caught:
            tune("broken")
        assert stop is kill or "the same command resumes" in str(caught.value)
    assert tune("broken") == unbroken
    assert len(taken) == steps + len(stops) * (stop is kill)
    assert_same_weights(only("broken/*/*/*/best.pt"), only("unbroken/*/*/*/best.pt"))
    assert not list(Path("broken").rglob("resume.pt"))


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere there are no workers")
def test_a_dead_worker_costs_no_step(checkpoints, pets, monkeypatch):
    def dying(features, build=finetune.training_batch):
        built.append(None)
        if len(built) == 5:  # counted in the worker
            time.sleep(0.5)
            os.kill(os.getpid(), signal.SIGKILL)
        return build(features)

    built = []
    flags = (FLAGS, "--ckpt", checkpoints["mlm"], "--out")
    with monkeypatch.context() as patch, pytest.raises(UserError, match="has died.*the same command resumes"):
        patch.setattr(finetune, "training_batch", dying)
        run(finetune.main, *flags, "broken")
    assert 0 < load(only("broken/*/*/*/resume.pt"))["step"] <= 4
    for out in ("broken", "unbroken"):
        run(finetune.main, *flags, out)
    assert_same_weights(only("broken/*/*/*/best.pt"), only("unbroken/*/*/*/best.pt"))
