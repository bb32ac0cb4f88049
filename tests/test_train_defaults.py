"""A run's defaults, and which settings it has when its command is repeated."""

import json
import math
from pathlib import Path

import pytest
from helpers import load, read_json, refused, run

import train
from extras.pretraining import fast
from extras.pretraining.command import with_defaults
from extras.pretraining.settings import Settings
from support import cli
from support.budget import Budget

FLAGS = "--size L1-H16-A2 --seq-len 32 --batch-size 4 --steps 4 --out run --data"


def forget_what_was_typed(folder):
    config = read_json(f"{folder}/config.json")
    del config["typed"]
    Path(folder, "config.json").write_text(json.dumps(config))


def test_the_same_flags_go_on_with_the_stored_settings_when_a_default_has_changed(corpus, monkeypatch, capsys):
    run(train.main, FLAGS, corpus, "--recipe fast --exit-after 0.001s")
    monkeypatch.setattr(fast, "BOLD_LR", 2e-2)
    run(train.main, FLAGS, corpus, "--recipe fast --log-every 1")
    assert load("run/day5.pt")["settings"]["lr"] == 1e-2 and "began with: --lr 0.01." in capsys.readouterr().err


def test_other_flags_are_refused_by_name_unless_they_mean_the_same(corpus):
    run(train.main, FLAGS, corpus, "--recipe fast --arch modernbert --exit-after 0.001s")
    assert "--arch modern (was modernbert)" in refused(train.main, FLAGS, corpus, "--recipe fast")
    run(train.main, FLAGS, corpus, "--recipe fast --arch modernbert --dropout 0")
    assert Path("run/day5.pt").exists()


def test_a_run_with_no_record_of_its_flags_goes_on_if_those_typed_agree(corpus, capsys):
    run(train.main, FLAGS, corpus, "--recipe fast --arch modernbert --lr 1e-3 --exit-after 0.001s")
    forget_what_was_typed("run")
    assert "--lr 0.002 (was 0.001)" in refused(train.main, FLAGS, corpus, "--recipe fast --lr 2e-3")
    run(train.main, FLAGS, corpus, "--recipe fast")
    assert load("run/day5.pt")["arch"] == "modernbert" and "--lr 0.001 --arch modernbert" in capsys.readouterr().err


def test_a_run_with_no_record_never_runs_a_file_that_the_command_does_not_name(corpus):
    Path("my.py").write_text("from objectives import OBJECTIVES\nMINE = OBJECTIVES['random']")
    run(train.main, FLAGS, corpus, "--objective my.py:MINE --exit-after 0.001s")
    forget_what_was_typed("run")
    Path("my.py").write_text("open('ran', 'w')")
    assert "(was my.py:MINE)" in refused(train.main, FLAGS, corpus) and not Path("ran").exists()


@pytest.mark.parametrize("corpus_name", ["mine", "sample"])
@pytest.mark.parametrize("door", [{}, {"recipe": "fast"}])
def test_steps_have_no_time_limit_unless_a_day_length_is_typed(corpus_name, door):
    flags = {"data": corpus_name, "steps": 100_000, "days": 1} | door
    assert train.budget_of(with_defaults(flags), 64) == Budget(100_000, math.inf, 1)
    assert train.budget_of(with_defaults(flags | {"days": 2, "day_length": 30.0}), 64) == Budget(100_000, 60.0, 2)


def test_a_run_of_steps_that_began_with_a_time_limit_keeps_it(corpus, capsys):
    run(train.main, FLAGS, corpus, "--days 1 --day-length 24h --exit-after 0.001s")
    config = read_json("run/config.json")
    del config["typed"]["day_length"]
    Path("run/config.json").write_text(json.dumps(config))
    run(train.main, FLAGS, corpus, "--days 1")
    assert load("run/day1.pt")["settings"]["day_length"] == 86400 and "found step 1" in capsys.readouterr().out


def test_trained_weights_get_a_lower_rate_once(corpus):
    def rate(out, *flags):
        run(train.main, FLAGS, corpus, "--recipe fast --out", out, *flags)
        return json.loads(Path(out, "config.json").read_text())["settings"]["lr"]

    assert rate("first") == 1e-2
    assert rate("second", "--init first/day5.pt") == rate("third", "--init second/day5.pt") == 2e-3


@pytest.mark.parametrize(
    ("flags", "length", "batch_size", "short_steps"),
    [
        ("--recipe fast", 256, 16, 1000),
        ("--recipe fast --seq-len 256", 256, 16, 0),
        ("--recipe fast --seq-len 64", 64, 64, 0),
        ("--recipe fast --batch-size 32", 256, 32, 0),
        ("--recipe fast --batch-size 32 --short-steps 5", 256, 32, 5),
        ("--recipe fast --data sample", 128, 8, 0),
        ("--recipe fast --arch modernbert", 64, 64, 0),
        ("--recipe fast --arch bert", 512, 8, 1000),
        ("--recipe fast --size L4-H256-A4", 512, 8, 1000),
        ("--recipe fast --size small", 512, 64, 1000),
        ("--arch modern", 512, 64, 0),
    ],
)
def test_the_fast_recipes_steps_if_no_sequence_has_padding(flags, length, batch_size, short_steps):
    settings = with_defaults(cli.parse(Settings, None, f"--data mine --size tiny {flags}".split()))
    assert (settings.seq_len, settings.batch_size, settings.short_steps) == (length, batch_size, short_steps)
