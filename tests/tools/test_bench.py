"""That the benchmark runs and counts rightly. No test judges a speed."""

import contextlib
import time
from functools import partial

import pytest
import torch
from helpers import read_json, refused, run, words
from torch.utils.flop_counter import FlopCounterMode

from model import Config
from support.runtime import Runtime
from tools import bench
from tools.bench import contenders, race


def test_the_command_reports_every_side(warm_processes):
    run(bench.main, "--cases mlm corruption --size L1-H16-A2 --batch-size 1 --rounds 1 --device cpu --json bench.json")
    cases = read_json("bench.json")["cases"]
    assert [row["contender"] for row in cases["mlm"]] == ["plainbert", "transformers", "transformers, expert"]
    ours, *others = cases["mlm"]
    assert all(theirs["ratio"] == pytest.approx(ours["rate"] / theirs["rate"]) for theirs in others)
    assert ours["peak_mb"] > 0 and len(cases["corruption"]) >= 6


def steps_that_take(seconds, runtime):
    """A contender whose steps take those times in turn, by a clock that stands still otherwise."""
    now = [0.0]
    time.perf_counter = lambda: now[0]
    for step in seconds:
        now[0] += step
        yield


def test_rates_and_ratios_are_those_of_a_worked_example(warm_processes):
    entrants = {  # the first turn warms up, and is not counted
        "plainbert": race.Work(
            partial(steps_that_take, [99, 99, 1, 1, 2, 2, 1, 3]), steps=2, amounts=[1, 400, 400, 400]
        ),
        "peer": race.Work(partial(steps_that_take, [99, 2, 10, 4]), steps=1, amounts=[1, 100, 100, 100]),
    }
    ours, theirs = race.take_turns(entrants, Runtime("cpu"), rounds=3, unit="tokens/s")
    assert (ours["rate"], ours["seconds"], ours["ratio"]) == (100, 4, 1)  # of 200, 100 and 100 tokens a second
    assert (theirs["rate"], theirs["ratio"], theirs["ratio_range"]) == (25, 4, [4, 10])  # of 50, 10 and 25


def test_each_side_is_credited_with_the_tokens_that_it_embeds(monkeypatch):
    def counted(entrants, runtime, rounds, unit):
        for name, work in entrants.items():
            with contextlib.closing(work.start(runtime)) as steps:
                for turn in range(2):
                    embedded.clear()
                    for _ in range(work.steps):
                        next(steps)
                    credited[name, turn] = (work.amounts[turn], sum(embedded))
        return []

    def embedding(ids, table, *rest, plain=torch.nn.functional.embedding):
        embedded.append(int((ids != contenders.PAD).sum()) * (len(table) == contenders.VOCAB_SIZE))
        return plain(ids, table, *rest)

    embedded, credited = [], {}
    monkeypatch.setattr(bench, "take_turns", counted)
    monkeypatch.setattr(torch.nn.functional, "embedding", embedding)
    bench.pretraining("shuffle_random", bench.Settings(size="L1-H16-A2", batch_size=2), Runtime("cpu"), 1, 1.0)
    assert len(credited) == 6 and all(amount == seen > 0 for amount, seen in credited.values())
    assert all(credited[name, 0] != credited[name, 1] for name, _ in credited)  # each turn has new batches


def test_a_slowed_corruption_is_really_slowed(corpus, warm_processes):
    flags = words("--size L1-H16-A2 --seq-len 32 --batch-size 4 --device cpu --data", corpus)
    with race.started(flags, threads=1, delay=0.1) as slowed:
        assert slowed.log[race.WARM_UP_STEPS - 1]["seconds"] >= 0.1 * race.WARM_UP_STEPS  # a bound, on any machine


def test_whole_commands_take_turns(corpus, monkeypatch, warm_processes):
    monkeypatch.setattr(bench, "matrix_rate", lambda runtime: 1.0)  # these cases do not use it
    monkeypatch.setattr(bench, "TINY", "--size L1-H16-A2 --seq-len 32 --batch-size 4")
    run(bench.main, "--cases slow_corruption --rounds 1 --device cpu --json bench.json --data", corpus)
    plain, slowed = read_json("bench.json")["cases"]["slow_corruption"]
    assert slowed["contender"] == "plainbert, slowed"
    assert slowed["ratio"] == pytest.approx(plain["rate"] / slowed["rate"])
    assert "no earlier output" in refused(bench.main, "--json", corpus / "meta.json")


@pytest.mark.parametrize("objective", ["mlm", "shuffle_random"])
@pytest.mark.parametrize("start", [contenders.our_pretraining, contenders.experts_pretraining])
def test_ours_and_the_expert_spend_nothing_on_padding(objective, start):
    config, ids = Config.of_size("L2-H32-A2", contenders.VOCAB_SIZE), contenders.random_sequences(1, 0.65)
    many = torch.cat([contenders.random_sequences(1, 0.65, seed) for seed in range(500)])
    assert (many != contenders.PAD).float().mean() == pytest.approx(0.65, abs=0.002)
    steps = start(config, objective, ids[None], False, Runtime("cpu", "fp32"))
    with FlopCounterMode(display=False) as counter, contextlib.closing(steps):
        for _ in range(contenders.BATCHES):
            next(steps)
    tolerance = 0.01 if start is contenders.our_pretraining else 0.04  # its last layer sees unscored tokens too
    assert counter.get_total_flops() == pytest.approx(bench.useful_flops(config, ids, objective), rel=tolerance)
