"""The five files and support/ are a whole product."""

import os
import random
import shutil
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from helpers import ROOT, SMALL, assert_same_weights, log_of, on_ranks, only, patterned_text, read_json, run, script
from mock_hub import MockHub

import data
import finetune
import train
from support import hub

# Runs commands of the checkout that its first argument names, and then lists the files of ours that were loaded.
DRIVER = """
import importlib, pathlib, sys
root = sys.argv[1]
sys.path[:] = [root, *(path for path in sys.path if not pathlib.Path(path, "train.py").exists())]
from support import cli
for command in " ".join(sys.argv[2:]).split(" ; "):
    name, *flags = command.split()
    cli.run(lambda: importlib.import_module(name).main(flags))
files = {getattr(module, "__file__", None) or "" for module in list(sys.modules.values())}
ours = [file for file in files if file.startswith(root + "/") and not (".venv" in file or "/tests/" in file)]
print("loaded:", *ours)
"""


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    """A copy without extras/ and tools/, and a script that runs commands in a checkout."""
    copy = tmp_path_factory.mktemp("alone") / "copy"
    shutil.copytree(ROOT / "support", copy / "support")
    for path in ROOT.glob("*.py"):
        shutil.copy(path, copy)
    copy.with_name("driver.py").write_text(DRIVER)
    return copy


def run_in(checkout, driver, *commands, **environment):
    done = script(driver, checkout, " ; ".join(commands), **environment)
    assert done.returncode == 0, done.stderr
    return [Path(file) for file in done.stdout.rpartition("loaded:")[2].split()]


@pytest.fixture
def run_alone(alone):
    return lambda *commands, **environment: run_in(alone, alone.with_name("driver.py"), *commands, **environment)


def test_the_two_commands_give_the_same_bits_alone_and_load_no_extra(alone, corpus, glue):
    pretraining = f"--objective shuffle_random {SMALL} --size L1-H512-A8 --steps 4 --days 1 --data {corpus}"
    on_ranks(2, pretraining, "--out whole")
    for flags in ("--exit-after 0.001s", ""):
        on_ranks(2, alone, "train", pretraining, "--out alone", flags, script=alone.with_name("driver.py"))
    assert_same_weights("whole/day1.pt", "alone/day1.pt")

    for name, checkout in {"whole": ROOT, "alone": alone}.items():
        commands = [
            f"train {pretraining} --out one-{name}",
            f"finetune --task mnli --ckpt {name}/day1.pt --data {glue} --seeds 1 --epochs 2 --lr 1e-2",
        ]
        loaded = run_in(checkout, alone.with_name("driver.py"), *commands)
        assert {path.parent for path in loaded} == {checkout, checkout / "support"}
    whole, other = (only(f"{name}/day1-results/mnli/*/seed1/dev.jsonl").read_text() for name in ("whole", "alone"))
    assert whole == other and "probability" in whole


def test_the_six_objectives_and_every_task_run_alone(run_alone, corpus, glue, papers_model):
    objectives = ["mlm", "shuffle", "random", "shuffle_random", "token_type", "first_char"]
    pretrainings = {name: f"{SMALL} --objective {name} --steps 2 --days 1 --data {corpus}" for name in objectives}
    tuning = f"--task glue squad --ckpt {papers_model} --data {glue} --seeds 1 --epochs 1 --max-length 48"
    for name, flags in pretrainings.items():
        run(train.main, flags, f"--out whole-{name}")
    run(finetune.main, tuning, "--out whole --pooling cls")  # through the door

    commands = [f"train {flags} --out alone-{name}" for name, flags in pretrainings.items()]
    run_alone(*commands, f"finetune {tuning} --out alone")
    for name in objectives:
        assert_same_weights(f"whole-{name}/day1.pt", f"alone-{name}/day1.pt")
        assert log_of(f"whole-{name}")[-1]["val_loss"] == log_of(f"alone-{name}")[-1]["val_loss"]
    files = [path.relative_to("whole") for path in Path("whole").rglob("dev*.json*")]
    assert len(files) == 11 and all(("whole" / file).read_text() == ("alone" / file).read_text() for file in files)


def test_the_sample_and_the_hubs_text_and_tasks_are_read_alone(run_alone, papers_model):
    rng = random.Random(0)
    server = MockHub([[patterned_text(rng, 3) for _ in range(30)]], configs=["default", "20231101.en"])
    rte = {"sentence1": ["a", "b"], "sentence2": ["c", "d"], "label": [0, 1]}
    snapshot = Path("cache/datasets--nyu-mll--glue/snapshots", hub.REVISIONS["nyu-mll/glue"], "rte")
    snapshot.mkdir(parents=True)
    for split in ("train", "validation"):
        pyarrow.parquet.write_table(pyarrow.table(rte), snapshot / f"{split}-00000-of-00001.parquet")
    try:
        commands = ["data sample --out alone", "data wikibooks --tokenizer train --vocab-size 300"]
        run_alone(*commands, HF_HOME=os.path.abspath("home"), **server.environment)
    finally:
        server.shutdown()
        server.server_close()
    run(data.main, "sample --out whole")
    assert data.Corpus("alone").meta == data.Corpus("whole").meta
    assert data.Corpus("corpora/wikibooks").meta["documents"] == 60

    tuning = f"finetune --task rte --ckpt {papers_model} --seeds 1 --epochs 1 --out out"
    run_alone(tuning, HF_HUB_CACHE=os.path.abspath("cache"), **server.environment)  # the Hub is down: the cache serves
    assert read_json("out/results.json")["tasks"]["rte"]["dev_rows"] == 2


def test_the_rehearsal_runs_alone_and_a_mistake_is_named(alone, run_alone):
    run_alone("train --size L1-H16-A2 --day-length 0.1s --data sample")
    assert only("runs/*-sample-seed1/day5.pt")
    for flags, message in {"--recipe fast": "unrecognized", "--objective electra": "invalid choice"}.items():
        done = script(alone.with_name("driver.py"), alone, "train", flags)
        assert done.returncode == 1 and message in done.stderr and len(done.stderr.splitlines()) == 1
