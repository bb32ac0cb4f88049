"""An objective in a user's file. tests/promises/test_install.py follows the docs' page about it."""

import shutil
import sys
from pathlib import Path

import pytest
from helpers import SMALL, assert_same_weights, load, read_json, refused, run

import finetune
import train
from tools import explain, export

FILE = """
import torch
from plainbert.objectives import IGNORE, Objective, random

calls = []

def mine(ids, vocab, rng, rate=0.15):
    '''My very own.'''
    seen, labels = random(ids, vocab, rng, rate)
    {fault}
    return seen, labels

MINE = Objective(mine, ("original", "random"), lr_base=5e-5, lr=5e-5)
"""


def write(fault="pass", path="my.py"):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(FILE.format(fault=fault))


def test_a_users_objective_trains_as_the_objective_that_it_repeats_and_resumes_from_another_folder(pretrain):
    write(path="ideas/my.py")
    flags = "--dropout 0 --steps 4 --objective"
    pretrain("own", f"{flags} ideas/my.py:MINE --exit-after 0.001s", ranks=2)
    shutil.move("ideas", "moved")
    own, ours = (
        load(pretrain(out, f"{flags} {name}") / "day5.pt")["model"]
        for out, name in [("own", "moved/my.py:MINE"), ("ours", "random")]
    )
    assert all((own[name] - ours[name]).abs().max() < 1e-5 for name in ours if name.startswith("encoder."))


def test_the_checkpoint_of_a_users_objective_needs_no_file_and_runs_none(pretrain, pets, capsys):
    write()
    path = pretrain("run", "--objective mlm+my.py:MINE --steps 2") / "day5.pt"
    run(explain.main, "cat --objective mlm+my.py:MINE --ckpt", path)
    assert "MINE" in capsys.readouterr().out

    Path("my.py").write_text("open('ran', 'w')")
    run(finetune.main, "--task custom --data pets --seeds 1 --epochs 1 --out tuned --ckpt", path)
    run(export.main, path, "exported")
    assert_same_weights(*(pretrain(out, f"--steps 1 --init {path}") / "day5.pt" for out in ("a", "b")))
    assert "never runs a file" in refused(explain.main, "cat --ckpt", path)
    assert "never runs a file" in refused(train.main, "--steps 1 --continue-from", path)
    assert read_json("tuned/results.json")["tasks"]["custom"]["dev_rows"] == 24
    assert Path("exported/model.safetensors").exists() and not Path("ran").exists()


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("return seen", "rule on shapes: it must return two tensors"),
        ("labels = labels[:, 1:]", "rule on shapes: its labels have shape"),
        ("labels = labels.float()", "rule on shapes: its labels are torch.float32"),
        ("ids.copy_(seen)", "rule on purity: it changed an argument"),
        ("vocab.token_type.add_(1)", "rule on purity: it changed an argument"),
        ("seen, labels = random(ids, vocab, None)", "rule on purity: the same arguments"),
        ("calls.append(1); seen = seen if len(calls) % 2 else ids", "rule on purity: the same arguments"),
        ("seen = seen.roll(1, 1)", "rule on special tokens: it changed one"),
        ("labels = labels.clamp(min=0)", "rule on special tokens: it scored one"),
        ("seen = torch.where(labels == 1, ids[:, :1], seen)", "rule on special tokens: it wrote id"),
        ("seen = seen.masked_fill(labels == 1, 10**6)", "rule on special tokens: it wrote id 1000000"),
        ("labels = labels.masked_fill(labels == 1, 2)", "rule on label range: it gave the label 2"),
        ("labels = labels.masked_fill(labels == 0, -1)", "rule on label range: it gave the label -1"),
        ("1 / 0", "failed on its first batch: ZeroDivisionError: division by zero (line 10)"),
        ("if", "could not be run: SyntaxError"),
    ],
)
def test_a_broken_rule_is_named_before_anything_is_written(corpus, fault, message):
    write(fault)
    assert message in refused(train.main, SMALL, "--objective my.py:MINE --steps 2 --out run --data", corpus)
    assert not Path("run").exists()


def test_a_wrong_name_gets_the_right_ones():
    write()
    assert "named mine: it has MINE" in refused(train.main, "--objective my.py:mine")


HELPED = """
from plainbert.objectives import Objective, random
import helper

def mine(ids, vocab, rng):
    from deeper.names import NAME
    assert (helper.NAME, NAME) == ("{name}", "{name}")
    return random(ids, vocab, rng)

{name} = Objective(mine, ("original", "random"), lr_base=5e-5, lr=5e-5)
"""


def write_with_helpers(name):
    Path(name, "deeper").mkdir(parents=True)
    Path(name, "my.py").write_text(HELPED.format(name=name))
    Path(name, "helper.py").write_text(f"import base\nNAME = '{name}'")
    Path(name, "base.py").write_text("")
    Path(name, "unused.py").write_text("")
    Path(name, "deeper/names.py").write_text(f"NAME = '{name}'")


def test_each_file_gets_the_helpers_of_its_own_folder(pretrain):
    write_with_helpers("a")
    write_with_helpers("b")
    assert load(pretrain("run", "--objective a/my.py:a+b/my.py:b --steps 2") / "day5.pt")["step"] == 2


@pytest.mark.parametrize("name", ["data", "model", "train", "support"])
def test_a_helper_may_have_the_name_of_one_of_our_modules(pretrain, name):
    Path("ideas").mkdir()
    Path(f"ideas/{name}.py").write_text("RATE = 0.3")
    Path("ideas/my.py").write_text(f"import {name}\n" + FILE.format(fault=f"from {name} import RATE; {name}.RATE"))
    ours = sys.modules[name]
    assert load(pretrain("run", "--objective ideas/my.py:MINE --steps 2") / "day5.pt")["step"] == 2
    assert sys.modules[name] is ours and f"{name}.py of --objective" in load("run/day5.pt")["code"]


@pytest.mark.parametrize(
    ("edited", "line", "counts"),
    [
        ("my.py", "RATE = 0.2", True),
        ("base.py", "RATE = 0.2", True),
        ("deeper/names.py", "RATE = 0.2", True),
        ("unused.py", "RATE = 0.2", False),
        ("my.py", "# a comment", False),
    ],
)
def test_an_edit_to_the_file_or_a_helper_refuses_resuming_and_is_noted_on_continuing(
    pretrain, corpus, capsys, edited, line, counts
):
    write_with_helpers("a")
    flags = "--objective a/my.py:a --steps 2 --days 1"
    pretrain("run", f"{flags} --exit-after 0.001s")
    with open(f"a/{edited}", "a") as file:
        file.write(f"\n{line}")
    run(train.main, flags, "--continue-from run/last.pt --out more")
    assert ("goes on under the new code" in capsys.readouterr().err) == counts
    if counts:
        assert f"you edited {Path(edited).name}" in refused(train.main, SMALL, flags, "--out run --data", corpus)
    else:
        assert (pretrain("run", flags) / "day1.pt").exists()
