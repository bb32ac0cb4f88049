import math
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from helpers import (
    days,
    load,
    log_of,
)

from extras.pretraining.command import optimizer_for
from extras.pretraining.settings import Settings
from support.cli import UserError
from support.optimizer import Optimizer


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
    device = "cpu" if fused else "mps"
    optimizer = optimizer_for(ours, Settings(), SimpleNamespace(device=torch.device(device), precision=precision))
    assert bool(optimizer.adam.defaults["fused"]) == fused
    plain = torch.optim.AdamW([{"params": [theirs.weight]}, {"params": [theirs.bias], "weight_decay": 0}], 0.1)
    for size in (100, 0.01, math.nan, 3):
        x = size * torch.randn(5, 4)
        optimizer.backward(size * ours(x).square().mean())
        norm = optimizer.gradient_norm()
        optimizer.step(0.1, clip=norm.clamp(min=1))
        if not math.isnan(size):
            (size * theirs(x).square().mean()).backward()
            torch.testing.assert_close(norm, torch.nn.utils.clip_grad_norm_(theirs.parameters(), 1.0))
            plain.step()
            plain.zero_grad()
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_the_fp16_scale_has_a_floor():
    network = torch.nn.Linear(1, 1)
    optimizer = Optimizer(network, torch.optim.AdamW(network.parameters(), fused=True), "fp16")
    for x in [math.inf] * 200 + [1.0]:
        optimizer.backward(network(torch.tensor([x])).sum())
        optimizer.step(0.1, optimizer.gradient_norm().clamp(min=1))
    assert (optimizer.scale, optimizer.skipped, optimizer.bad) == (1, 200, 0) and network.weight.isfinite()


def test_ten_bad_steps_stop_a_run_however_seldom_it_logs(pretrain, at_step):
    poisoned = []
    at_step(range(7, 1000), lambda network: poisoned.append(poison(network)))
    with pytest.raises(UserError, match="10 steps in a row"):
        pretrain("run", "--steps 999 --log-every 1000")
    assert len(poisoned) == 10


def test_the_step_that_wrecks_the_weights_replaces_no_checkpoint(pretrain, at_step):
    at_step([4], lambda network: network.output.weight.data.mul_(1e8))  # its gradient is still finite
    with pytest.raises(UserError, match="diverged by step 4"):
        pretrain("run", "--steps 12 --save-every 0.000001s")
    assert load("run/last.pt")["step"] == 3
