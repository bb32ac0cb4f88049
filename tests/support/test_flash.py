"""The flash path and its start-up check, on a CPU stand-in for the kernel."""

import pytest
import torch
from helpers import log_of, read_json, run
from stand_ins import flash_on_the_cpu

import finetune
import train
from model import Config
from support import runtime

SMALL = "--size L2-H32-A2 --seq-len 32 --batch-size 8 --lr 1e-3 --steps 5 --log-every 1 --precision bf16 --device cpu"


@pytest.fixture
def card(monkeypatch):
    monkeypatch.setattr(runtime, "has_flash", lambda device: True)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("size", ["L1-H8-A1", "small", "L1-H256-A2"])
def test_a_sound_kernel_passes_and_draws_nothing(card, capsys, precision, size):
    state = torch.get_rng_state()
    with flash_on_the_cpu():
        assert runtime.flash_works(Config.of_size(size, 9), torch.device("cpu"), precision)
    assert torch.equal(state, torch.get_rng_state()) and not capsys.readouterr().err


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("missing", "not enabled"),
        ("rows mix", "output differs"),
        ("no window", "output differs"),
        ("nan", "gradient differs"),
        ("no dropout", "another rate"),
        ("other mask", "drops other weights"),
    ],
)
def test_a_faulty_one_gives_way_aloud(card, capsys, fault, message):
    with flash_on_the_cpu(fault):
        assert not runtime.flash_works(Config.of_size("small", 9), torch.device("cpu"), "bf16")
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(("size", "precision"), [("small", "fp32"), ("L1-H12-A1", "bf16"), ("L1-H512-A1", "bf16")])
def test_flash_attention_is_not_tried_on_what_it_cannot_take(card, capsys, size, precision):
    with flash_on_the_cpu() as calls:
        assert not runtime.flash_works(Config.of_size(size, 9), torch.device("cpu"), precision)
    assert not calls and not capsys.readouterr().err


@pytest.mark.parametrize(("capability", "expected"), [((7, 0), False), ((7, 5), False), ((8, 0), True), ((9, 0), True)])
def test_flash_attention_needs_ampere(monkeypatch, capability, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert runtime.has_flash(torch.device("cuda")) == expected and not runtime.has_flash(torch.device("cpu"))


@pytest.mark.parametrize("case", ["shuffle_random", "mlm --recipe fast", "electra --arch convbert", "bart"])
def test_a_run_with_it_follows_one_without(corpus, monkeypatch, case):
    flags = (SMALL, f"--dropout 0 --objective {case} --data", corpus)
    run(train.main, *flags, "--out plain")
    monkeypatch.setattr(runtime, "has_flash", lambda device: True)
    with flash_on_the_cpu() as calls:
        run(train.main, *flags, "--out flash")
    assert calls["forward"] > 2 + 2 * 5
    for key in ("loss", "grad_norm", "val_loss"):
        assert log_of("flash")[-1][key] == pytest.approx(log_of("plain")[-1][key], rel=0.03)


def test_a_run_goes_on_without_a_faulty_kernel(corpus, card, capsys):
    with flash_on_the_cpu("nan") as calls:
        run(train.main, SMALL, "--out run --data", corpus)
    assert "failed its check" in capsys.readouterr().err and calls["forward"] == 1
    assert log_of("run")[-1]["skipped_steps"] == 0


def test_fine_tuning_uses_it(checkpoints, pets, card):
    flags = "--task custom --data pets --seeds 1 --epochs 1 --precision bf16 --device cpu --out out --ckpt"
    with flash_on_the_cpu() as calls:
        run(finetune.main, flags, checkpoints["mlm"])
    assert calls["forward"] == 3 + 2 * (3 + 3)  # the check; two layers in three steps and three predictions
    assert read_json("out/results.json")["tasks"]["custom"]["dev_rows"] == 24
