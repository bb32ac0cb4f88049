"""Other people's machines, as far as this one can play them: their Pythons, systems, host names and precisions."""

import os
import re
import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest
import torch
import warm
from helpers import ROOT, only, read_json, script

from extras.encoders.modern import ModernEncoder
from model import Config
from support import runtime
from tools.compare.commands import Command

# A Python whose environments hold a shell script. What it can do is set by the files beside it.
FAKE_PYTHON = """#!/bin/sh
case "$*" in
    *version_info*) [ ! -e is_old ] ;;
    "-m venv"*) mkdir -p .venv/bin; cp "$0" .venv/bin/python ;;
    *"import pip"*) [ -e .venv/pip ] ;;
    *ensurepip*) [ -e has_ensurepip ] && touch .venv/pip ;;
    "-m pip --python"*) [ -e has_pip ] && touch .venv/pip ;;
    "-m pip install"*) [ -e .venv/pip ] && [ ! -e is_offline ] && echo "$*" >> installed ;;
esac
"""


@pytest.fixture
def make():
    for name in ("Makefile", "requirements.txt", "constraints.txt"):
        shutil.copy(ROOT / name, name)
    Path("python").write_text(FAKE_PYTHON)
    Path("python").chmod(0o755)

    def make(*traits):
        for name in ("is_old", "has_ensurepip", "has_pip", "is_offline"):
            Path(name).touch() if name in traits else Path(name).unlink(missing_ok=True)
        done = subprocess.run(
            ["make", "PYTHON=./python"], capture_output=True, text=True, env={"PATH": os.environ["PATH"]}
        )
        return done.stdout if done.returncode else None

    return make


@pytest.mark.parametrize("mended", ["has_ensurepip", "has_pip"])
@pytest.mark.parametrize(
    ("traits", "advice"),
    [(["is_old"], "PYTHON=python3.12"), ([], "python3-venv"), (["has_ensurepip", "is_offline"], "CONSTRAINTS=")],
)
def test_a_failed_set_up_says_what_to_do_and_spoils_no_later_one(make, traits, advice, mended):
    assert re.search(f"^error: .*{advice}", make(*traits), re.MULTILINE)
    assert make(mended) is None and make(mended) is None
    assert Path("installed").read_text() == "-m pip install -q -c constraints.txt -r requirements.txt\n"


def test_an_environment_of_an_old_python_is_replaced(make):
    Path(".venv/bin").mkdir(parents=True)
    Path(".venv/bin/python").symlink_to(shutil.which("false"))
    Path(".venv/.product").touch()
    assert make("has_ensurepip") is None and Path("installed").exists() and only(".venv-*/.product")


def test_the_requirements_have_no_upper_bound_and_make_pins_them_all():
    required, pinned = (
        re.findall(r"(?m)^\w.*", (ROOT / name).read_text()) for name in ("requirements.txt", "constraints.txt")
    )
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    declared = [
        *project["dependencies"],
        *(one for group in project["optional-dependencies"].values() for one in group),
    ]
    assert required[0].startswith("transformers")  # or pip replaces an installed version 4, or breaks it
    assert set(project["dependencies"]) <= set(required) <= set(declared)
    assert {re.fullmatch(r"([\w-]+)>=[\d.]+(; python_version .*)?", line)[1] for line in required} <= {
        line.split("==")[0] for line in pinned
    }


AS_WINDOWS = """
import importlib, os, pathlib, signal, sys, enum, torch._dynamo
root, corpus, glue = sys.argv[1:]
sys.path.insert(0, root)
kept = {name: number for name, number in signal.Signals.__members__.items() if name in ("SIGINT", "SIGTERM")}
for name in signal.Signals.__members__.keys() - kept.keys():
    delattr(signal, name)
signal.Signals = enum.IntEnum("Signals", kept)
import filelock, tokenizers, tqdm
for name in ("fork", "killpg", "sched_getaffinity"):
    delattr(os, name)
sys.modules.update(resource=None, fcntl=None)
for path in pathlib.Path(root).glob("[set]*/**/*.py"):
    parts = path.relative_to(root).with_suffix("").parts
    if parts[0] in ("support", "extras", "tools") and parts[-1] != "__main__":
        importlib.import_module(".".join(parts).removesuffix(".__init__"))
import train, finetune, support.feed, types
support.feed.sys = types.SimpleNamespace(platform="win32")
train.main(f"--size L1-H16-A2 --seq-len 32 --batch-size 4 --steps 2 --days 1 --out run --data {corpus}".split())
finetune.main(f"--task rte --ckpt run/day1.pt --seeds 1 --epochs 1 --out out --data {glue}".split())
"""


def test_all_imports_and_both_commands_do_without_what_windows_lacks(corpus, glue):
    Path("as_windows.py").write_text(AS_WINDOWS)
    done = script("as_windows.py", ROOT, corpus, glue)
    assert done.returncode == 0, done.stderr
    assert read_json("out/results.json")["tasks"]["rte"]["dev_rows"] == 20


def test_a_mac_runs_on_mps_only_when_asked(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert [runtime.choose_device(name).type for name in ("auto", "mps")] == ["cpu", "mps"]


def test_mps_is_not_asked_for_a_logspace(monkeypatch):
    devices, logspace = [], torch.logspace
    monkeypatch.setattr(torch, "logspace", lambda *a, **k: devices.append(str(k["device"])) or logspace(*a, **k))
    encoder = ModernEncoder(Config.of_size("L1-H16-A2", 9)).to("meta")
    for is_mps in (False, True):
        monkeypatch.setattr(torch.Tensor, "is_mps", is_mps)
        encoder(torch.zeros(1, 3, dtype=torch.int64, device="meta"), torch.ones(1, 3, dtype=torch.bool))
    assert devices == ["meta", "cpu"]


def test_a_study_on_two_ranks_does_not_use_the_machines_name():
    Path("rank.py").write_text("import os; print('dials', os.environ['MASTER_ADDR'])")
    (done,) = warm.run_together(Command("rank.py", [], ranks=2).words(), [os.environ])
    assert done.returncode == 0 and done.stdout.count("127.0.0.1") == 2


def test_the_readme_shows_the_tested_launcher_and_a_command_for_one_gpu():
    commands = re.findall(
        r"(?m)^(.*) train\.py --objective shuffle_random --size small", (ROOT / "README.md").read_text()
    )
    assert commands == ["torchrun --nproc_per_node 2", "python"]


@pytest.fixture
def native_bf16(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True})


@pytest.mark.parametrize(
    ("size", "asked", "has_amx", "few_shapes", "chosen"),
    [
        ("tiny", "auto", True, True, "fp32"),
        ("tiny", "auto", False, False, "fp32"),
        ("tiny", "auto", False, True, "bf16"),
        ("L2-H64-A2", "auto", False, True, "fp32"),
        ("small", "auto", True, False, "bf16"),
        ("tiny", "bf16", True, False, "bf16"),
    ],
)
def test_a_cpu_takes_bf16_only_where_that_is_faster(native_bf16, monkeypatch, size, asked, has_amx, few_shapes, chosen):
    monkeypatch.setattr(runtime, "HAS_AMX", has_amx)
    cpu = runtime.Runtime("cpu", asked)
    cpu.tune(Config.of_size(size, 9), few_shapes)
    assert cpu.precision == chosen and (cpu.autocast_dtype is None) == (chosen == "fp32")
