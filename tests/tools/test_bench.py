"""That the benchmark runs and counts rightly. No test judges a speed."""

import contextlib

import pytest
from helpers import read_json, refused, run
from torch.utils.flop_counter import FlopCounterMode

from model import Config
from support.runtime import Runtime
from tools import bench
from tools.bench import contenders


def test_the_command_reports_every_side():
    run(bench.main, "--cases mlm corruption --size L1-H16-A2 --batch-size 1 --rounds 1 --device cpu --json bench.json")
    cases = read_json("bench.json")["cases"]
    assert [row["contender"] for row in cases["mlm"]] == ["plainbert", "transformers", "transformers, expert"]
    ours, *others = cases["mlm"]
    assert all(theirs["ratio"] == pytest.approx(ours["rate"] / theirs["rate"]) for theirs in others)
    assert ours["peak_mb"] > 0 and len(cases["corruption"]) >= 6


def test_whole_commands_take_turns(corpus, monkeypatch):
    monkeypatch.setattr(bench, "TINY", "--size L1-H16-A2 --seq-len 32 --batch-size 4")
    run(bench.main, "--cases slow_corruption --rounds 1 --device cpu --json bench.json --data", corpus)
    plain, slowed = read_json("bench.json")["cases"]["slow_corruption"]
    assert slowed["contender"] == "plainbert, slowed"
    assert slowed["ratio"] == pytest.approx(plain["rate"] / slowed["rate"])
    assert "no train.py" in refused(bench.main, "--cases fast_recipe --against . --data", corpus)


@pytest.mark.parametrize("objective", ["mlm", "shuffle_random"])
@pytest.mark.parametrize("start", [contenders.our_pretraining, contenders.experts_pretraining])
def test_ours_and_the_expert_spend_nothing_on_padding(objective, start):
    config, ids = Config.of_size("L2-H32-A2", contenders.VOCAB_SIZE), contenders.random_sequences(1, 0.65)
    assert (ids != contenders.PAD).float().mean() == pytest.approx(0.65, abs=0.002)
    steps = start(config, objective, ids, False, Runtime("cpu", "fp32"))
    with FlopCounterMode(display=False) as counter, contextlib.closing(steps):
        for _ in range(contenders.BATCHES):
            next(steps)
    tolerance = 0.01 if start is contenders.our_pretraining else 0.04  # its last layer sees unscored tokens too
    assert counter.get_total_flops() == pytest.approx(bench.useful_flops(config, ids, objective), rel=tolerance)
