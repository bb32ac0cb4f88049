"""Whatever stops a pretraining, sound weights are kept, and no process stays behind."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import warm
from helpers import ROOT, SMALL, assert_same_weights, is_alive, load, torchrun_command, wait_until, words

from extras.objectives import SYSTEMS
from extras.objectives.base import System
from support import cli
from support.optimizer import Optimizer

pytestmark = [pytest.mark.workers, pytest.mark.skipif(sys.platform != "linux", reason="elsewhere there are no workers")]

# The fault strikes a worker's sixth batch, while the file `armed` exists.
FAULTY = """
import os, pathlib, signal, time
from objectives import Objective, random

calls = []

def faulty(ids, vocab, rng):
    calls.append(os.getpid())
    if calls.count(os.getpid()) == 6 and os.path.exists("armed"):
        pathlib.Path(f"worker{{os.environ.get('RANK', 0)}}").write_text(str(os.getpid()))
        {fault}
    return random(ids, vocab, rng)

X = Objective(faulty, ("original", "random"), lr_base=5e-5, lr=5e-5)
"""
FLAGS = "--objective my.py:X --steps 12 --days 1"
DIES = "os.environ.get('RANK', '1') == '1' and (time.sleep(0.5), os.kill(os.getpid(), signal.SIGKILL))"


def arm(fault):
    Path("my.py").write_text(FAULTY.format(fault=fault))
    Path("armed").touch()


def assert_resumes(pretrain, ranks=1):
    assert 0 < load("run/last.pt")["step"] <= 5
    Path("armed").unlink()
    assert_same_weights(*(pretrain(out, FLAGS, ranks) / "day1.pt" for out in ("run", "unbroken")))


@contextlib.contextmanager
def launched(command):
    """Its process, and that of the worker that the fault has struck."""
    process = warm.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, start_new_session=True)
    try:
        wait_until(lambda: Path("worker0").exists() and Path("worker0").read_text())
        yield process, int(Path("worker0").read_text())
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


@pytest.mark.parametrize(("fault", "message"), [("raise ValueError('a bug')", "a bug"), (DIES, "has died")])
def test_an_objective_that_raises_or_a_dead_worker_costs_no_step(pretrain, capsys, fault, message):
    arm(fault)
    with pytest.raises(Exception, match=message):
        pretrain("run", FLAGS)
    assert "saved at step 5; the same command resumes" in capsys.readouterr().out
    assert_resumes(pretrain)


def test_a_dead_worker_of_another_rank_costs_no_step(pretrain, corpus):
    arm(DIES)
    with launched(torchrun_command(2, SMALL, FLAGS, "--out run --data", corpus)) as (launcher, _):
        assert launcher.wait()
    assert_resumes(pretrain, ranks=2)


def test_a_loss_that_keeps_failing_costs_no_step(pretrain, monkeypatch):
    class Failing(System):
        calls = 0

        def loss_sums(self, *arguments):
            Failing.calls += 1
            assert Failing.calls <= 3, "a bug"
            return super().loss_sums(*arguments)

    monkeypatch.setitem(SYSTEMS, "mine", Failing)
    with pytest.raises(AssertionError, match="a bug"):
        pretrain("run", "--objective mine --steps 12 --days 1")
    assert load("run/last.pt")["step"] == 3


def test_weights_that_are_half_updated_are_not_saved(pretrain, monkeypatch):
    def failing(optimizer, *arguments, update=Optimizer.update):
        update(optimizer, *arguments)
        if optimizer.good == 3:
            raise MemoryError

    monkeypatch.setattr(Optimizer, "update", failing)
    with pytest.raises(MemoryError):
        pretrain("run", "--steps 12 --days 1")
    assert not Path("run/last.pt").exists()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_an_objective_that_hangs_can_be_stopped_and_its_worker_ends_too(pretrain, corpus, number):
    arm("time.sleep(1000)")
    command = [sys.executable, *words(ROOT / "train.py", SMALL, FLAGS, "--out run --data", corpus)]
    with launched(command) as (process, worker):
        wait_until(lambda: Path("run/log.jsonl").read_text().count("\n") == 5)
        process.send_signal(number)
        assert process.wait()
        wait_until(lambda: not is_alive(worker))
    if number != signal.SIGKILL:
        assert_resumes(pretrain)


@pytest.mark.parametrize("second", [signal.SIGINT, signal.SIGTERM])
def test_a_second_ctrl_c_ends_a_step_that_hangs_but_its_echo_does_not(pretrain, at_step, monkeypatch, second):
    def pressed_twice(pause):
        signal.raise_signal(signal.SIGINT)
        time.sleep(pause)
        signal.raise_signal(second)

    at_step([2], lambda network: pressed_twice(0))
    assert load(pretrain("echo") / "last.pt")["step"] == 2
    monkeypatch.setattr(cli, "ECHO", 0.01)
    at_step([2], lambda network: (pressed_twice(0.02), time.sleep(1000)))
    with pytest.raises(KeyboardInterrupt):
        pretrain("twice")
    assert not [child for child in warm.multiprocessing.active_children() if child.daemon]


def test_a_study_passes_a_second_ctrl_c_on_and_waits_for_its_job():
    job = "from support import cli; import os, pathlib, time\nwith cli.catching(*cli.STOP_SIGNALS):\n"
    Path("job.py").write_text(job + "    pathlib.Path('worker0').write_text(str(os.getpid())); time.sleep(1000)")
    study = f"import os, sys; sys.path.insert(0, {str(ROOT)!r}); os.environ['PYTHONPATH'] = sys.path[0]\n"
    study += "from tools.compare.commands import Command, execute; execute('stage', [Command('job.py', [])])"
    with launched([sys.executable, "-c", study]) as (process, job):
        process.send_signal(signal.SIGINT)
        time.sleep(2 * cli.ECHO)
        assert is_alive(job)
        process.send_signal(signal.SIGINT)
        assert process.wait() and not is_alive(job)
