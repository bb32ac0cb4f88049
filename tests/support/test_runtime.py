import platform
from types import SimpleNamespace

import pytest
import torch
from helpers import run

import finetune
import train
from support import runtime
from support.cli import UserError
from tools import probe


@pytest.mark.parametrize(("native", "expected"), [(False, "fp16"), (True, "bf16")])
def test_emulated_bf16_does_not_count(monkeypatch, native, expected):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation=True: native or including_emulation)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True} if native else {})
    assert runtime.choose_precision("auto", torch.device("cuda")) == expected
    assert runtime.choose_precision("auto", torch.device("cpu")) == ("bf16" if native else "fp32")


def test_more_ranks_than_gpus_names_the_flag(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with pytest.raises(UserError, match="--nproc_per_node 1 trains on the same batches"):
        runtime.choose_device("auto", 0, 2)


@pytest.mark.parametrize(("cuda", "cause"), [(None, "build for CPUs"), ("13.0", "driver")])
def test_a_gpu_that_pytorch_cannot_see_is_never_passed_over_in_silence(monkeypatch, capsys, cuda, cause):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(runtime, "has_nvidia_card", lambda: True)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with pytest.raises(UserError, match=f"{cause}.* torch --index-url .*whl/cu126.*add --device cpu"):
        runtime.choose_device("auto")
    with pytest.raises(UserError, match="whl/cu126"):
        runtime.choose_device("cuda")

    runtime.choose_device("cpu")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    runtime.choose_device("auto")
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    ("error", "capability", "message"),
    [
        ("no kernel image is available for execution on the device", (7, 0), "no kernels for this card.*whl/cu126"),
        ("no kernel image is available for execution on the device", (12, 0), "whl/cu130"),
        ("CUDA-capable device(s) is/are busy or unavailable", (9, 0), "busy.*--device"),
    ],
)
def test_a_gpu_that_runs_no_kernel_is_refused_at_once(monkeypatch, error, capability, message):
    def fail(*arguments, **options):
        raise RuntimeError(f"CUDA error: {error}\nCUDA kernel errors might be asynchronously reported")

    answers = {"is_available": True, "device_count": 1, "set_device": None, "get_device_name": "card"}
    for name, answer in (answers | {"get_device_capability": capability}).items():
        monkeypatch.setattr(torch.cuda, name, lambda *arguments, answer=answer: answer)
    monkeypatch.setattr(torch, "ones", fail)
    commands = {train.main: "", finetune.main: "--task rte --ckpt missing.pt", probe.main: "--ckpt missing.pt"}
    for main, flags in commands.items():
        with pytest.raises(UserError, match=message):
            run(main, flags, "--data missing")


def test_both_commands_turn_cudnn_attention_off(pretrain, pets):
    tune = "--task custom --data pets --seeds 1 --epochs 1 --ckpt run/day5.pt"
    for command in (lambda: pretrain("run", "--steps 1"), lambda: run(finetune.main, tune)):
        torch.backends.cuda.enable_cudnn_sdp(True)
        command()
        assert not torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize(("refused", "expected"), [((), {-4: 0, -1: 2**30}), ((-4,), {})])
def test_the_allocator_settings_suit_an_old_glibc_and_come_together(monkeypatch, refused, expected):
    accepted = {}

    def mallopt(setting, value):
        if setting in refused or (setting == -3 and value > 2**25):  # the threshold's limit before 2.35
            return 0
        accepted[setting] = value
        return 1

    monkeypatch.setattr(platform, "libc_ver", lambda: ("glibc", "2.31"))
    monkeypatch.setattr(runtime.ctypes, "CDLL", lambda name: SimpleNamespace(mallopt=mallopt))
    runtime.keep_freed_memory()
    assert accepted == expected
