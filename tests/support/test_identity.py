"""A user edits the method and repeats a command: the edit runs, and no old result passes for its."""

import os
from pathlib import Path

import pytest
from helpers import SMALL, copy_of_plainbert, load, only, read_json, script

from support import files, identity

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


@pytest.fixture
def checkout():
    """Commands of a copy of plainbert, and edits to it."""

    class Checkout:
        root = copy_of_plainbert()

        def run(self, command, *arguments, status=0):
            program = f"import runpy, sys; sys.path.insert(0, sys.argv.pop(1)); runpy.run_module({command!r}, "
            Path("launch.py").write_text(program + "run_name='__main__', alter_sys=True)")
            done = script("launch.py", self.root, *arguments)
            assert done.returncode == status, done.stderr
            return done.stdout + done.stderr

        def edit(self, name, old, new):
            text = (self.root / name).read_text()
            assert old in text
            (self.root / name).write_text(text.replace(old, new))

    return Checkout()


def test_an_edited_objective_is_trained_anew_and_an_edited_comment_is_not(checkout, corpus):
    flags = (SMALL, "--objective shuffle --steps 2 --days 1 --data", corpus)
    checkout.run("train", *flags)
    first = only("runs/*")
    checkout.edit("objectives.py", "Shuffled Word Detection", "Detection of shuffled words")
    assert "found step 2" in checkout.run("train", *flags) and only("runs/*") == first

    checkout.edit("objectives.py", "permute(ids, text, rate, rng)", "permute(ids, text, 2 * rate, rng)")
    assert "another objectives.py, so this is a new run" in checkout.run("train", *flags)
    assert "found step 2" in checkout.run("train", *flags)
    (second,) = set(Path("runs").iterdir()) - {first}
    assert not load(first / "day1.pt")["model"]["output.bias"].equal(load(second / "day1.pt")["model"]["output.bias"])
    assert "another objectives.py" in checkout.run("train", *flags, "--out", first, status=1)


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


def test_an_edited_network_is_not_exported_as_the_stock_one_even_once_the_edit_is_undone(checkout, corpus):
    checkout.edit("model.py", *PRE_NORM)
    checkout.run("train", SMALL, "--steps 1 --days 1 --out run --data", corpus)
    assert "an edit to model.py" in checkout.run("tools.export", "run/day1.pt exported", status=1)
    checkout.edit("model.py", *reversed(PRE_NORM))
    assert "an edit to model.py" in checkout.run("tools.export", "run/day1.pt exported", status=1)
    assert not os.path.exists("exported")
