"""A user edits the method and repeats a command: the edit runs, and no old result passes for its."""

from pathlib import Path

import pytest
from helpers import SMALL, load, log_of, only, read_json, run

import train
from support import files, identity
from support.cli import UserError
from support.identity import Identity

PRE_NORM = (
    "x = self.attention_norm(x + self.dropout(self.attention_out(context)))",
    "x = x + self.dropout(self.attention_out(self.attention_norm(context)))",
)


def test_the_shipped_hashes_are_those_of_the_files():
    advice = (
        "If this is an experiment of yours, this failure is as it should be. For a change that is to ship, "
        "raise identity.VERSIONS where results change, and run: python -m support.identity"
    )
    assert identity.todays_hashes()["syntax"] == files.read_json(identity.SHIPPED)["syntax"], advice


@pytest.mark.parametrize(
    ("other", "is_same"),
    [
        ('def f(x):\n    """Another docstring."""\n    return (\n        x + 1  # a comment\n    )', True),
        ("def f(x): return x + 1", True),
        ("def f(x): return x + 1.0", False),
        ("def f(x): return x + True", False),
        ("def f(x): return x - 1", False),
        ("def f(x=None): return x + 1", False),
    ],
)
def test_a_files_hash_follows_its_code_and_nothing_else(other, is_same):
    first = b'def f(x):\n    """One."""\n    return x + 1'
    assert (identity.syntax_hash(first) == identity.syntax_hash(other.encode())) == is_same


def test_an_edited_objective_is_trained_anew_and_an_edited_comment_is_not(checkout, corpus):
    flags = (SMALL, "--objective shuffle --steps 2 --days 1 --data", corpus)
    checkout.run("train", *flags)
    first = only("runs/*")
    checkout.edit("objectives.py", "Shuffled Word Detection", "Detection of shuffled words")
    assert "found step 2" in checkout.run("train", *flags) and only("runs/*") == first

    checkout.edit("objectives.py", "permute(ids, text, rate, rng)", "permute(ids, text, 2 * rate, rng)")
    assert "before you edited objectives.py. To go on with it anyway, add --allow-edits" in checkout.run(
        "train", *flags
    )
    assert "found step 2" in checkout.run("train", *flags)
    (second,) = set(Path("runs").iterdir()) - {first}
    assert not load(first / "day1.pt")["model"]["output.bias"].equal(load(second / "day1.pt")["model"]["output.bias"])
    assert "add --allow-edits" in checkout.run("train", *flags, "--out", first, status=1)


def test_an_edited_fine_tuner_or_network_scores_anew_and_keeps_the_old_result(checkout, checkpoints, glue, bank):
    tuning = ("--task rte --seeds 1 --epochs 1 --out out --data", glue, "--ckpt", checkpoints["mlm"])
    probing = ("--out out --data", bank, "--ckpt", checkpoints["mlm"])
    checkout.run("finetune", *tuning)
    checkout.run("tools.probe", *probing)
    checkout.edit("finetune.py", '"RTE", ["accuracy"]', '"RTE", ["accuracy", "f1"]')
    assert "another finetune.py" in checkout.run("finetune", *tuning)
    merged = read_json("out/results.json")
    assert "f1" in merged["tasks"]["rte"]["runs"][0]["scores"] and len(merged["others"]) == 1

    checkout.edit("model.py", *PRE_NORM)
    said = checkout.run("finetune", *tuning)
    assert "run again" in said and "was trained with another model.py" in said
    checkout.run("tools.probe", *probing)
    assert len(list(Path("out").glob("probe-*.json"))) == 2


@pytest.mark.parametrize(
    ("name", "stages"),
    [
        ("support/tokenizer.py", "pretraining fine-tuning probe"),
        ("extras/a_new_subject/idea.py", "pretraining fine-tuning probe"),
        ("extras/pretraining/continuing.py", "pretraining"),
        ("extras/finetuning/resampling.py", "fine-tuning probe"),
        ("finetune.py", "fine-tuning"),
    ],
)
def test_an_edit_counts_for_the_stages_that_run_its_folder(monkeypatch, name, stages):
    monkeypatch.setattr(identity, "todays_edits", lambda: {name: "abc"})
    assert [stage for stage in identity.OWN_SOURCES if name in identity.code_of(stage)] == stages.split()


def test_every_source_counts_and_a_file_at_the_top_only_if_it_is_imported(checkout, monkeypatch):
    monkeypatch.setattr(identity, "ROOT", checkout.root)
    for name in ("my_layer.py", "plot.py", "support/.#cli.py"):
        (checkout.root / name).write_text("X = 1")
    checkout.edit("model.py", "import re\n", "import re\nimport my_layer\n")
    checkout.edit("support/tokenizer.py", "def join(self", "def join(self, unused")
    assert identity.todays_edits.__wrapped__().keys() == {"model.py", "my_layer.py", "support/tokenizer.py"}


def test_work_goes_where_it_is_or_else_to_a_free_place():
    def work(lr=1, version="1", **edits):
        return Identity({"lr": lr}, {}, {"version": version, **edits})

    usual, other = Path("run"), Path("other")
    stored = {usual: work(), other: work(a="1")}
    assert identity.place_for(work(), {}, usual) == usual
    assert identity.place_for(work(a="1"), stored, usual, allow_edits=True) == other
    assert identity.place_for(work(b="1"), {other: work(a="1")}, usual, allow_edits=True) == other
    new = [identity.place_for(one, stored, usual, allow_edits=True) for one in (work(lr=2), work(version="2"))]
    assert len({*new, *stored}) == 4 and identity.place_for(work(b="1"), stored, usual) not in stored
    with pytest.raises(UserError, match="could mean run or other"):
        identity.place_for(work(b="1"), stored, usual, allow_edits=True)


def test_other_settings_get_their_own_folder_and_find_it_again(corpus, capsys):
    for lr in ("1e-3", "2e-3", "2e-3", "1e-3"):
        run(train.main, SMALL, "--steps 1 --days 1 --data", corpus, "--lr", lr)
    assert [load(path)["settings"]["lr"] for path in sorted(Path("runs").glob("*/day1.pt"))] == [1e-3, 2e-3]
    assert capsys.readouterr().err.count("--lr 0.002 (was 0.001). This is a new run") == 1


BUGGY = """
from pathlib import Path
from objectives import Objective, random

def mine(ids, vocab, rng):
    assert not Path("crash").exists()
    return random(ids, vocab, rng)

MINE = Objective(mine, ("original", "random"), lr_base=5e-5, lr=5e-5)
"""


def test_a_crashed_run_goes_on_once_its_bug_is_mended_and_records_both_versions(corpus, at_step, capsys):
    flags = (SMALL, "--objective my.py:MINE --steps 6 --days 1 --data", corpus)
    Path("my.py").write_text(BUGGY)
    at_step([3], lambda network: Path("crash").touch())
    with pytest.raises(AssertionError):
        run(train.main, *flags)
    assert "with --allow-edits" in capsys.readouterr().out
    folder, buggy = only("runs/*"), load(only("runs/*/last.pt"))["code"]

    Path("my.py").write_text(BUGGY.replace("assert", "_ ="))
    run(train.main, *flags, "--allow-edits --exit-after 0.001s")
    run(train.main, *flags)  # the edit has been accepted
    assert only("runs/*") == folder and [line["step"] for line in log_of(folder)] == [1, 2, 3, 4, 5, 6]
    for record in (read_json(folder / "config.json"), load(folder / "day1.pt")):
        assert record["earlier_code"] == [{"code": buggy, "until_step": 3}] and record["code"] != buggy


@pytest.mark.parametrize("recipe", ["paper", "fast"])
def test_a_figure_that_is_added_in_the_middle_of_a_run_is_logged(checkout, corpus, recipe):
    flags = (SMALL, f"--recipe {recipe} --steps 2 --days 1 --out run --data", corpus)
    run(train.main, *flags, "--exit-after 0.001s")
    checkout.edit("train.py", "return tally.figures(runtime)", 'return tally.figures(runtime) | {"mine": 7}')
    assert "found step 1" in checkout.run("train", *flags, "--allow-edits") and log_of("run")[-1]["mine"] == 7
