import dataclasses
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest
from helpers import ROOT, python, refused

import data
import finetune
import train
from extras.encoders import ENCODERS
from extras.finetuning import settings as fine_tuning
from extras.objectives import SYSTEMS, parts
from extras.pretraining.settings import Settings
from support import cli
from tools import bench, compare, demo, download, explain, export, probe

TRAIN = SimpleNamespace(__name__="train", main=train.main, Settings=Settings)  # with the flags behind its door
FINETUNE = SimpleNamespace(__name__="finetune", main=finetune.main, Settings=fine_tuning.Settings)
COMMANDS = [data, TRAIN, FINETUNE, bench, compare, demo, download, explain, export, probe]
MAY_BE_ZERO = {"seed", "seeds", "pretrain_seeds", "dropout", "short_steps"}
NUMBERS = [
    pytest.param(command, field, id=f"{command.__name__} {field.name}")
    for command in COMMANDS
    for field in dataclasses.fields(command.Settings)
    if re.search("int|float", str(field.type))
]


@pytest.mark.parametrize(("command", "field"), NUMBERS)
def test_senseless_numbers_are_refused_by_name(command, field):
    values = ["-1", "nan", "inf", "many", "-1s", "nans", "0s"]
    if field.name not in MAY_BE_ZERO:
        values.append("0")
    if field.name in ("rate", "final_rate", "dropout"):
        values.append("1.5")
    for value in values:
        assert cli.flag(field.name) in refused(command.main, f"{cli.flag(field.name)}={value}")


@pytest.mark.parametrize(
    ("command", "flags", "message"),
    [
        (train, "--size L2-H100-A3", "A dividing H"),
        (train, "--size L0-H8-A1", "--size"),
        (train, "--objective shufle", "invalid choice"),
        (train, "--rate 0.6", "--rate is at most 0.5"),
        (train, "--final-rate 0.6", "--final-rate is at most 0.5"),
        (train, "--objective repeated --rate 0.2", "takes no rate"),
        (train, "--objective mlm+", "invalid choice"),
        (train, "--objective mlm+shufle", "invalid choice"),
        (train, "--objective mlm+mlm", "two parts named mlm"),
        (train, "--objective mlm+electra", "cannot be part of a sum"),
        (train, "--objective mlm+repeated --loss-weights 1", "has 2"),
        (train, "--loss-weights 2", "goes with a sum"),
        (train, "--objective missing.py:NAME", "missing.py, which does not exist"),
        (train, "--init {ckpt} --continue-from {ckpt}", "give one"),
        (train, "--seq-len 2", "--seq-len"),
        (train, "--save-every 10", "30s, 10m or 24h"),
        (train, "--data missing", "no corpus at missing"),
        (train, "--data .", "not a prepared corpus"),
        (train, "--data=", "--data"),
        (train, "--init missing.pt", "no checkpoint missing.pt"),
        (train, "--device cuda:99", "--device"),
        (train, "--device tpu", "--device"),
        (train, "--data {corpus} --stop-words missing.txt", "--stop-words"),
        (train, "--data {corpus} --stop-words klingon", "--stop-words"),
        (data, "missing.txt", "missing.txt is not a file"),
        (data, "sample --encoding base64", "--encoding"),
        (data, "sample --tokenizer missing.json", "no tokenizer at missing.json"),
        (data, "sample --tokenizer {corpus}/meta.json", "not a tokenizer.json"),
        (data, "sample --tokenizer {corpus} --vocab-size 999", "--tokenizer train"),
        (data, "sample sample", "--out"),
        (data, "{corpus}", "a prepared corpus already"),
        (finetune, "--task rte --ckpt missing.pt", "no checkpoint missing.pt"),
        (finetune, "--task rte --ckpt .", "not a model folder"),
        (finetune, "--task rte --ckpt {ckpt} --data missing", "does not exist"),
        (finetune, "--task custom --ckpt {ckpt}", "--data"),
        (finetune, "--task rte --ckpt {ckpt} --eval-only --from-scratch", "cannot go with"),
        (export, "missing.pt folder", "no checkpoint missing.pt"),
    ],
)
def test_a_mistake_in_the_flags_is_named(corpus, checkpoints, command, flags, message):
    assert message in refused(command.main, flags.format(corpus=corpus, ckpt=checkpoints["mlm"]))


def test_a_mistake_is_one_line_and_no_traceback():
    done = python(ROOT / "data.py", "missing.txt")
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (1, "", 1)


def test_torchrun_passes_every_flag_of_train_on():
    from torch.distributed.run import get_args_parser

    parser = get_args_parser()
    flags = [cli.flag(field.name) for field in dataclasses.fields(Settings)]
    assert parser.parse_args(["train.py", *flags]).training_script_args == flags


@pytest.mark.parametrize("command", COMMANDS)
def test_every_flag_is_explained_by_help(command, capsys):
    with pytest.raises(SystemExit):
        command.main(["--help"])
    shown = capsys.readouterr().out
    for field in dataclasses.fields(command.Settings):
        argument = field.metadata["argument"]
        assert argument["help"] and (field.name if "positional" in argument else cli.flag(field.name)) in shown


@pytest.mark.parametrize("command", COMMANDS)
def test_a_default_that_help_shows_can_be_typed(command):
    for field in dataclasses.fields(command.Settings):
        argument = field.metadata["argument"]
        shown = cli.show_duration(field.default) if field.default and argument.get("type") is cli.duration else None
        if shown and f"(default: {shown})" in argument["help"]:
            assert cli.duration(shown) == field.default
        elif "type" in argument and f"(default: {field.default})" in argument["help"]:
            assert argument["type"](str(field.default)) == field.default


@pytest.mark.parametrize("command", [train, finetune])
def test_help_has_the_papers_flags_first_and_every_flag_in_a_group(command, capsys):
    with pytest.raises(SystemExit):
        command.main(["--help"])
    general, first, *_ = re.split(r"\n\n(?=\S[^\n]*:\n)", capsys.readouterr().out)[1:]
    assert re.findall(r"--[\w-]+", general) == ["--help"]
    assert first.startswith("the paper's settings") and "--lr" in first and "--precision" not in first


def test_help_calls_a_command_that_is_a_package_by_its_name(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [str(ROOT / "tools/compare/__main__.py")])
    with pytest.raises(SystemExit):
        compare.main(["--help"])
    assert capsys.readouterr().out.startswith("usage: compare [-h]")


def test_a_reader_that_leaves_early_ends_the_command_quietly():
    program = "from support import cli; cli.run(lambda: [print(n) for n in range(10**6)])"
    done = subprocess.run(f'{sys.executable} -c "{program}" | head -1', shell=True, cwd=ROOT, capture_output=True)
    assert (done.stdout, done.stderr) == (b"0\n", b"")


def test_help_names_the_objectives_and_encoders_of_the_extras():
    words = {
        field.name: re.findall(r"\w+", field.metadata["argument"]["help"]) for field in dataclasses.fields(Settings)
    }
    assert {*parts.built_in(), *SYSTEMS} <= set(words["objective"]) and ENCODERS.keys() - {"bert"} <= set(words["arch"])
