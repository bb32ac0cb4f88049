import dataclasses
import itertools
import multiprocessing
import os
import signal
import sys
import time
from pathlib import Path

import pytest
import torch
from helpers import ROOT, assert_same_weights, load, log_of, python, run, script
from hypothesis import given
from hypothesis import strategies as st

import train
from objectives import OBJECTIVES
from support import feed
from support.cli import STOP_SIGNALS, UserError
from support.runtime import Runtime, seed_of

pytestmark = pytest.mark.workers
CPU = Runtime("cpu", "fp32")
SMALL = "--size L1-H16-A2 --seq-len 32 --batch-size 8 --steps 10 --log-every 1 --device cpu --out run --data"
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="elsewhere there are no workers")

dtypes = st.sampled_from([torch.bool, torch.int32, torch.int64, torch.float32])
shapes = st.lists(st.integers(0, 5), max_size=3)


def steps_from(start):
    return zip(itertools.count(start))


@given(st.lists(st.tuples(dtypes, shapes), max_size=6))
def test_tensors_arrive_unchanged_and_aligned_in_one_buffer(kinds):
    tensors = [torch.randint(3, shape).to(dtype).transpose(0, -1) for dtype, shape in kinds]
    arrived = feed.deliver(tensors, CPU)
    torch.testing.assert_close(arrived, tensors)
    assert len({tensor.untyped_storage().data_ptr() for tensor in arrived}) <= 1
    assert all(tensor.storage_offset() * tensor.itemsize % 16 == 0 for tensor in arrived)


@pytest.mark.parametrize("platform", [sys.platform, "darwin"])
def test_several_workers_keep_the_order(monkeypatch, platform):
    monkeypatch.setattr(feed, "worker_count", lambda runtime: 3)
    monkeypatch.setattr(feed.sys, "platform", platform)
    with feed.steps(lambda step: [torch.tensor(step), os.getpid()], steps_from(7), CPU) as batches:
        steps, builders = zip(*itertools.islice(batches, 10), strict=True)
    assert [int(step) for step in steps] == list(range(7, 17)) and not multiprocessing.active_children()
    assert len(set(builders) - {os.getpid()}) == (3 if platform == "linux" else 0)


def first_two(start):
    with feed.steps(lambda step: [step], steps_from(start), CPU) as batches:
        return next(batches) + next(batches)


@on_linux
def test_the_feed_works_inside_a_users_pool():
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply(first_two, (3,)) == [3, 4]


@on_linux
def test_a_batch_is_built_before_it_is_asked_for_but_not_without_end():
    def build(step):
        Path(f"built{step}").touch()
        return [torch.zeros(2**22)]

    with feed.steps(build, steps_from(0), CPU) as batches:
        next(batches)
        deadline = time.monotonic() + 60
        while not Path("built1").exists():
            assert time.monotonic() < deadline
        time.sleep(0.2)
        assert not Path("built2").exists()


@on_linux
def test_workers_leave_signals_to_their_parent_and_a_death_is_named():
    with feed.steps(lambda step: [torch.zeros(2**18), os.getpid()], steps_from(0), CPU) as batches:
        _, worker = next(batches)
        for number in STOP_SIGNALS:
            os.kill(worker, number)
        assert {builder for _, builder in itertools.islice(batches, 5)} == {worker}
        os.kill(worker, signal.SIGKILL)
        with pytest.raises(UserError, match="has died"):
            list(itertools.islice(batches, 5))


@pytest.mark.parametrize(("cores", "ranks", "expected"), [(16, 2, 4), (8, 2, 3), (2, 2, 1)])
@on_linux
def test_a_gpu_gets_the_spare_cores(monkeypatch, cores, ranks, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(cores))
    gpu = Runtime("cpu")
    gpu.device, gpu.local_ranks = torch.device("cuda"), ranks
    assert feed.worker_count(gpu) == expected and feed.worker_count(CPU) == 1


class Awkward(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


@pytest.mark.parametrize(
    ("error", "kind"),
    [(UserError("a and b"), UserError), (ValueError("a and b"), ValueError), (Awkward("a", "b"), RuntimeError)],
)
@on_linux
def test_an_objectives_error_comes_at_its_own_step(corpus, monkeypatch, error, kind):
    plain, calls = OBJECTIVES["shuffle_random"], itertools.count()

    def faulty_objective(*arguments):
        if next(calls) == 7:  # the held-out rows and a sample of labels come first
            raise error
        return plain.corrupt(*arguments)

    monkeypatch.setitem(OBJECTIVES, "shuffle_random", dataclasses.replace(plain, corrupt=faulty_objective))
    with pytest.raises(kind, match="a and b") as caught:
        run(train.main, SMALL, corpus)
    assert "in faulty_objective" in caught.value.__notes__[0] and "\n" not in str(caught.value)
    assert len(log_of("run")) == 5 and load("run/last.pt")["step"] == 5 and not multiprocessing.active_children()


# Debuggers.

STOPS_ONCE = """
import pdb
from objectives import Objective, random

def stopping(ids, vocab, rng):
    if rng.initial_seed() == {seed}:
        {stop}
    return random(ids, vocab, rng)

MINE = Objective(stopping, ("original", "random"), lr_base=5e-5, lr=5e-5)
"""
SHOW_SHAPE = "p ('stopped with', len(ids))\n"


@on_linux
@pytest.mark.parametrize("stop", ["breakpoint()", "pdb.set_trace()"])
def test_a_breakpoint_in_an_objective_stops_at_its_step_and_changes_nothing(corpus, stop):
    for out, statement in {"plain": "pass", "run": stop}.items():
        Path("my.py").write_text(STOPS_ONCE.format(seed=seed_of(1, "corruption", 4), stop=statement))
        flags = (SMALL, corpus, "--objective my.py:MINE --out", out)
        done = (
            script(ROOT / "train.py", *flags)
            if out == "plain"
            else python(ROOT / "train.py", *flags, input=SHOW_SHAPE + "c\n")
        )
        assert done.returncode == 0, done.stderr
    before, after = done.stdout.split("('stopped with', 8)")
    assert "step 4: loss" in before and "step 5: loss" in after
    assert_same_weights("plain/day5.pt", "run/day5.pt")


@on_linux
def test_pdb_stops_in_an_objective_of_the_paper_at_a_training_step(corpus):
    commands = f"import objectives\nb objectives.permute, rng.initial_seed() == {seed_of(1, 'corruption', 4)}\nc\n"
    done = python("-m pdb", ROOT / "train.py", SMALL, corpus, input=commands + SHOW_SHAPE + "c\nq\n")
    before, after = done.stdout.split("('stopped with', 8)")
    assert "step 4: loss" in before and "complete after 10 steps" in after


@on_linux
def test_a_stream_keeps_its_order_across_a_breakpoint(monkeypatch):
    monkeypatch.setattr(sys, "breakpointhook", lambda: None)

    def item(number):
        if number == 2:
            breakpoint()
        return [number, os.getpid()]

    with feed.ahead(map(item, itertools.count()), CPU) as items:
        found = list(itertools.islice(items, 7))
    assert [number for number, _ in found] == list(range(7))
    assert [number for number, builder in found if builder == os.getpid()] == [2, 3, 4, 5, 6]
