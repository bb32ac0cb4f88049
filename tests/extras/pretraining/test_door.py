"""train.py's door: what goes through it, and that the same work is the same on either side."""

import dataclasses
import json
from pathlib import Path

import pytest
from helpers import (
    SMALL,
    assert_same_weights,
    copy_of_plainbert,
    load,
    log_of,
    only,
    read_json,
    refused,
    run,
    script,
    untimed,
)

import train
from extras.pretraining import command
from extras.pretraining.settings import Settings
from objectives import OBJECTIVES
from support import cli, upgrade


@pytest.mark.parametrize("name", OBJECTIVES)
def test_the_same_work_has_one_folder_and_the_same_bits_on_either_side(corpus, monkeypatch, name):
    flags = (SMALL, f"--objective {name} --steps 4 --days 2 --micro-batch-size 3 --rate 0.3 --data", corpus)
    run(train.main, *flags, "--recipe paper --out door")
    run(train.main, *flags, "--exit-after 0.001s --arch bert --stop-words english")
    with monkeypatch.context() as patch:
        patch.delattr(command, "main")
        run(train.main, *flags, "--out plain")
        run(train.main, *flags, "--exit-after 0.001s")
    run(train.main, *flags, "--no-compile")

    def record(folder):
        stored = load(folder / "day2.pt")
        stored["settings"] |= {"out": None, "exit_after": None}
        stored["outputs"] = {name: rows.tolist() for name, rows in stored["outputs"].items()}
        return {key: value for key, value in stored.items() if key not in ("model", "seconds")}

    for other in (Path("door"), only("runs/*")):
        assert_same_weights("plain/day2.pt", other / "day2.pt")
        assert untimed(log_of("plain")) == untimed(log_of(other)) and record(Path("plain")) == record(other)


def test_a_run_of_the_paper_alone_records_the_defaults_of_the_other_flags():
    papers = {field.name for field in dataclasses.fields(train.Settings)}
    others = {field.name: field.default for field in dataclasses.fields(Settings) if field.name not in papers}
    assert upgrade.ADDED_TO_RUNS == others | {"allow_edits": False}
    assert upgrade.ADDED_RUN_RESULTS.keys() == set(cli.named(Settings, cli.Role.RESULT)) - papers


@pytest.mark.parametrize("has_record", [True, False])
@pytest.mark.parametrize(
    ("flags", "difference"),
    [
        ("--recipe fast", "--recipe paper (was fast)"),
        ("--arch convbert", "--arch bert (was convbert)"),
        ("--final-rate 0.2", "--final-rate None (was 0.2)"),
        ("--objective electra", "--objective shuffle_random (was electra)"),
        ("--stop-words stop.txt", "another --stop-words"),
        ("--init {init}", "another --init"),
    ],
)
def test_a_command_of_the_paper_refuses_a_run_beyond_it(corpus, checkpoints, flags, difference, has_record):
    Path("stop.txt").write_text("cat\n")
    common = (SMALL, "--steps 2 --out run --data", corpus)
    run(train.main, *common, "--exit-after 0.001s", flags.format(init=checkpoints["shuffle_random"]))
    if not has_record:  # of the flags that were typed, as in the first release
        config = read_json("run/config.json")
        del config["typed"]
        Path("run/config.json").write_text(json.dumps(config))
    assert difference in refused(train.main, *common)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--objectve mlm", "unrecognized arguments: --objectve"),
        ("--objective mlmm", "invalid choice: 'mlmm'; choose from mlm, shuffle"),
        ("--objective=electra --lr none", "--lr: expected a number above 0"),
        ("--data sample --rate 0.6", "--rate is at most 0.5 for shuffle_random"),
    ],
)
def test_a_mistake_is_named(flags, message):
    assert message in refused(train.main, flags)


@pytest.mark.parametrize(
    ("old", "new", "objective"),
    [
        ("return min(1.0, rising, falling)", "return 0.0", "electra"),
        ("optimizer.step(lr, clip)", "optimizer.step(0.0, clip)", "mlm+repeated"),
        ("loss = loss_sum(logits, micro.scored.labels) / step.n_scored", "loss = 0 * logits.sum()", "mlm"),
    ],
    ids=["schedule", "update", "loss"],
)
def test_an_edit_to_train_py_holds_behind_the_door(corpus, old, new, objective):
    path = copy_of_plainbert() / "train.py"
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new).replace("WEIGHT_DECAY = 0.01", "WEIGHT_DECAY = 0.0"))
    done = script(path, SMALL, f"--objective {objective} --recipe fast --steps 2 --days 2 --out run --data", corpus)
    assert done.returncode == 0, done.stderr
    assert_same_weights("run/day1.pt", "run/day2.pt")
