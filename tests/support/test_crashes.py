"""Real processes, real signals. `make crash-test` runs the random test for 50 rounds."""

import contextlib
import os
import random
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import pytest
import warm
from helpers import (
    ROOT,
    assert_same_weights,
    free_port,
    is_alive,
    load,
    log_of,
    on_ranks,
    refused,
    torchrun,
    torchrun_command,
    untimed,
    wait_until,
    words,
)

import train
from extras import checkpoints as models

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="finds the workers through /proc")
FAULTY = ROOT / "tests" / "faulty_train.py"


@pytest.fixture(scope="module")
def flags(corpus):
    return words("--size L2-H32-A2 --seq-len 32 --batch-size 16 --lr 1e-3 --device cpu --log-every 1 --data", corpus)


@pytest.fixture(scope="module")
def across_epochs(flags):
    return [*flags, "--steps", "12", "--batch-size", "100"]


@pytest.fixture(scope="module")
def unbroken(across_epochs, tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    on_ranks(2, *across_epochs, "--out", out)
    return out


def logged_steps():
    return Path("run/log.jsonl").read_text().count("\n") if Path("run/log.jsonl").exists() else 0


@contextlib.contextmanager
def launched(*arguments):
    """A two-rank run in the folder run, once it has taken a new step: its launcher and its workers' ids."""
    before = logged_steps()
    launcher = warm.Popen(torchrun_command(2, *arguments, "--out run"), stdout=subprocess.DEVNULL)
    workers = []
    try:
        wait_until(lambda: logged_steps() > before or launcher.poll() is not None)
        workers += map(int, Path(f"/proc/{launcher.pid}/task/{launcher.pid}/children").read_text().split())
        assert len(workers) == 2
        yield launcher, workers
        launcher.wait(200)
        wait_until(lambda: not any(map(is_alive, workers)))
    finally:
        for pid in filter(is_alive, [launcher.pid, *workers]):
            os.kill(pid, signal.SIGKILL)


def test_hits_at_random_moments_lose_nothing(flags):
    rounds, rng, hits = int(os.environ.get("CRASH_ROUNDS", 3)), random.Random(0), Counter()
    steps = 100 + 15 * rounds
    flags = [*flags, "--steps", str(steps), "--save-every", "0.03s"]
    for number in range(rounds):
        with launched(*flags) as (launcher, workers):
            time.sleep(rng.uniform(0, 0.15))
            if number % 2:
                wait_until(lambda: list(Path("run").glob(".*.tmp")))  # a save is under way
            kind = ["SIGTERM to the launcher", "SIGKILL to all", "SIGKILL to one worker"][number % 3]
            for pid in [[launcher.pid], [*workers, launcher.pid], [rng.choice(workers)]][number % 3]:
                os.kill(pid, signal.SIGKILL if "KILL" in kind else signal.SIGTERM)
        hits[kind] += 1
        hits["left half a file"] += any(Path("run").glob(".*.tmp"))
        assert not Path("run/day5.pt").exists()
        assert all(models.read(path) for path in Path("run").glob("*.pt"))
        assert "KILL" in kind or load("run/last.pt")["step"] == logged_steps()
    print(dict(hits))

    for out in ("run", "whole"):
        on_ranks(2, *flags, f"--out {out} --save-every 1h")
    for day in range(1, 6):
        assert_same_weights(f"run/day{day}.pt", f"whole/day{day}.pt")
    assert [line["step"] for line in log_of("run")] == list(range(1, steps + 1))
    assert untimed(log_of("run")) == untimed(log_of("whole")) and not list(Path("run").glob(".*.tmp"))


def test_a_signal_to_one_worker_saves_and_stops_both(across_epochs, unbroken):
    assert "stopped and saved at step 5" in torchrun(2, "signal", *across_epochs, "--out run", script=FAULTY)
    on_ranks(2, *across_epochs, "--out run")
    assert_same_weights("run/day5.pt", unbroken / "day5.pt")
    assert untimed(log_of("run")) == untimed(log_of(unbroken)) and log_of("run")[-1]["epoch"] > 2


def test_two_launchers_equal_one_with_two_ranks(across_epochs, unbroken):
    meeting = f"--nnodes 2 --master_port {free_port()} --node_rank"
    nodes = [warm.Popen(torchrun_command(1, *across_epochs, "--out run", launcher=f"{meeting} {n}")) for n in (0, 1)]
    assert [node.wait(200) for node in nodes] == [0, 0]
    assert_same_weights("run/day5.pt", unbroken / "day5.pt")


def test_workers_of_a_killed_launcher_keep_the_folder_then_save_and_leave(flags):
    flags = [*flags, "--steps", "1000000"]
    with launched(*flags) as (launcher, workers):
        for pid in workers:
            os.kill(pid, signal.SIGSTOP)
        launcher.kill()
        launcher.wait()
        assert "in use" in refused(train.main, *flags, "--out run")
        for pid in workers:
            os.kill(pid, signal.SIGCONT)
    assert load("run/last.pt")["step"] == logged_steps()


def test_a_fast_clock_on_rank_1_changes_nothing(flags):
    on_ranks(2, "clock", *flags, "--day-length 0.3s --epochs 100000 --out run", script=FAULTY)
    before, last = log_of("run")[-2:]
    assert before["seconds"] < 1.5 <= last["seconds"]
    assert len(list(Path("run").glob("day*.pt"))) == 5 and load("run/day5.pt")["step"] == last["step"]


def test_a_non_finite_gradient_on_rank_1_is_skipped_by_both(flags):
    on_ranks(2, "nan", *flags, "--steps 8 --out run", script=FAULTY)
    log = log_of("run")
    assert [line["skipped_steps"] for line in log] == [0] * 4 + [1] * 4
    assert all(line["loss"] is not None for line in log) and log[-1]["val_loss"] is not None
