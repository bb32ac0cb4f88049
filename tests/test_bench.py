"""That the benchmark runs and counts rightly. No test judges a speed."""

import pytest
import torch
from helpers import read_json, run
from torch.utils.flop_counter import FlopCounterMode

from model import Config
from support.runtime import Runtime
from tools import _contenders as contenders
from tools import bench


def test_the_command_reports_both_sides():
    run(bench.main, "--cases mlm corruption --size L1-H16-A2 --batch-size 2 --rounds 1 --device cpu --json bench.json")
    cases = read_json("bench.json")["cases"]
    ours, theirs = cases["mlm"]
    assert (ours["contender"], theirs["contender"]) == ("plainbert", "transformers") and len(cases["corruption"]) >= 6
    assert theirs["ratio"] == pytest.approx(ours["rate"] / theirs["rate"]) and ours["peak_mb"] > 0


@pytest.mark.parametrize("objective", ["mlm", "shuffle_random"])
def test_our_step_does_the_useful_flops_and_no_others(objective):
    config, ids = Config.of_size("L2-H32-A2", contenders.VOCAB_SIZE), contenders.random_rows(4, 0.65)
    assert (ids != contenders.PAD).float().mean() == pytest.approx(0.65, abs=0.002)
    step = contenders.our_pretraining(config, Runtime("cpu", "fp32"), objective, compiled=False)
    with FlopCounterMode(display=False) as counter:
        step(ids)
    useful = bench.useful_flops(
        config, contenders.task_for(objective).corrupt(ids, torch.Generator()), objective == "mlm"
    )
    assert counter.get_total_flops() == pytest.approx(useful, rel=0.01)


@pytest.mark.gpu
def test_the_command_on_a_gpu():
    run(bench.main, "--cases shuffle_random --size tiny --rounds 1 --compile --json bench.json")
    assert len(read_json("bench.json")["cases"]["shuffle_random"]) == 4
    assert torch.cuda.get_device_name() in read_json("bench.json")["hardware"]
