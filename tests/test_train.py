import json
import math
import random
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from helpers import (
    ROOT,
    SMALL,
    assert_same_weights,
    load,
    log_of,
    on_ranks,
    pairwise_grid,
    read_json,
    refused,
    resolved,
    run,
    script,
    set_up,
    untimed,
)

import data
import train
from extras.encoders import ENCODERS
from extras.objectives import SYSTEMS
from extras.pretraining.settings import Settings
from extras.pretraining.steps import Loss, evaluate, micro_batches
from objectives import IGNORE, OBJECTIVES
from support.budget import Progress
from support.runtime import Runtime

RECORD_DROPOUT = """
import sys, torch, model, train

def recording(*arguments, step=train.train_step):
    with open("masks.txt", "a") as file:
        file.write(f"{model.Dropout(0.5)(torch.ones(64)).tolist()}\\n")
    return step(*arguments)

train.train_step = recording
train.main(sys.argv[1:])
"""


# Learning.


@pytest.fixture(scope="module")
def cycles(tmp_path_factory):
    """Each row runs through one cycle of words from a random start, so a word's position alone says little."""
    folder, cycle = tmp_path_factory.mktemp("cycles"), "the cat 12 of dog ; owl 7".split()
    rows = [
        " ".join(cycle[(start + i) % 8] for i in range(12))
        for start in random.Random(0).choices(range(8), weights=[8, 7, 6, 5, 4, 3, 2, 1], k=800)
    ]
    (folder / "text.txt").write_text("\n".join(rows))
    (folder / "vocab.txt").write_text("\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *cycle]))
    run(data.main, folder / "text.txt", "--split-on line --tokenizer", folder / "vocab.txt", "--out", folder / "corpus")
    return folder / "corpus"


# Detecting a change takes longer to learn than filling a mask.
BUDGETS = dict.fromkeys(["shuffle", "shuffle_random"], "--steps 900 --lr 2e-3") | {"random": "--steps 450 --lr 3e-3"}


@pytest.mark.parametrize("name", OBJECTIVES)
def test_every_objective_learns_to_use_context(pretrain, cycles, name):
    budget = BUDGETS.get(name, "--steps 200 --lr 5e-3")
    flags = f"--objective {name} {budget} --size L1-H64-A4 --batch-size 32 --dropout 0"
    folder = pretrain("run", flags + f" --log-every 900 --eval-every 900 --data {cycles}")

    # The floor for any model that sees a token and its position but not its neighbours, measured on many corruptions.
    settings = Settings(**read_json(folder / "config.json")["settings"])
    session = set_up(settings, cycles)
    batch = session.system.batch(session.sequences, session.sequences.for_step(0, 4000, seed=0), torch.Generator())
    scored = batch.labels != IGNORE

    def entropy(values):
        return torch.special.entr(values.unique(return_counts=True)[1] / len(values)).sum()

    seen = (100 * batch.ids + torch.arange(batch.ids.size(1)))[scored]
    floor = entropy(10_000 * seen + batch.labels[scored]) - entropy(seen)
    session.network.load_state_dict(load(folder / "day5.pt")["model"])
    assert train.evaluate(settings, session.network, batch, Runtime("cpu", "fp32"))["val_loss"] < 0.7 * floor


# Ranks and micro-batches.


def test_micro_batches_and_ranks_give_one_gradient_and_the_same_weights(pretrain):
    flags = "--objective mlm --dropout 0 --seq-len 128 --steps 5"  # rows of 10 to 128 tokens
    whole = pretrain("whole", flags)
    for other in (
        pretrain("micro", flags + " --micro-batch-size 2"),
        pretrain("ranks", flags + " --micro-batch-size 3", 2),
    ):
        assert_same_weights(whole / "day5.pt", other / "day5.pt", 1e-5)
        for ours, theirs in zip(untimed(log_of(whole)), untimed(log_of(other)), strict=True):
            assert ours == pytest.approx(theirs, rel=1e-5)

    flags += " --steps 1"  # after one step, Adam's first moment is a tenth of the gradient
    gradients = [
        [10 * state["exp_avg"] for state in load(folder / "last.pt")["resume"]["optimizer"]["adam"].values()]
        for folder in (pretrain("a", flags), pretrain("b", flags + " --micro-batch-size 2"), pretrain("c", flags, 2))
    ]
    for other in gradients[1:]:
        torch.testing.assert_close(gradients[0], other, atol=1e-5, rtol=0)


def test_seven_rows_on_two_ranks_and_steps_with_nothing_to_score(pretrain, corpus):
    shutil.copytree(corpus, "seven")
    documents = data.Corpus(corpus).documents.tolist()
    meta = {"held_out": [[0, documents[7]]], "fingerprint": "seven"}
    Path("seven/meta.json").write_text(json.dumps(read_json("seven/meta.json") | meta))
    flags = "--objective mlm --data seven --seq-len 128 --batch-size 7 --micro-batch-size 3 --rate 0.002 --steps 12"
    log = log_of(pretrain("run", flags, ranks=2))
    assert log[-1]["val_rows"] == 7 and log[-1]["skipped_steps"] == 0
    assert {line["loss"] == 0 for line in log} == {True, False}
    assert all(weight.isfinite().all() for weight in load("run/day5.pt")["model"].values())


@pytest.mark.parametrize(
    ("name", "arch", "rate"), pairwise_grid([*OBJECTIVES, *SYSTEMS, "mlm+token_type+repeated"], ENCODERS, [1e-9, 0.5])
)
def test_every_parameter_gets_a_gradient(corpus, checkpoints, name, arch, rate):
    teacher = str(checkpoints["mlm"]) if name == "distill" else None
    settings = Settings(name, "L2-H32-A2", batch_size=4, seq_len=32, rate=rate, arch=arch, teacher=teacher)
    session = set_up(settings, corpus)
    inputs = micro_batches(session.system, session.held_out, Runtime("cpu"))[0]
    Loss(session.network, session.system)(inputs).sum().backward()
    assert all(p.grad is not None and p.grad.isfinite().all() for p in session.network.parameters())


def test_dropout_differs_by_rank_seed_and_step(corpus):
    Path("record.py").write_text(RECORD_DROPOUT)
    for seed in (1, 2):
        on_ranks(2, SMALL, f"--steps 2 --seed {seed} --out run{seed} --data", corpus, script=Path("record.py"))
    masks = Path("masks.txt").read_text().splitlines()
    assert len(set(masks)) == len(masks) == 8


def test_evaluating_more_often_changes_no_weight(pretrain):
    assert_same_weights(pretrain("a") / "day5.pt", pretrain("b", "--steps 12 --eval-every 1") / "day5.pt")


# The budget.


def test_the_defaults_are_the_papers_table_2():
    for flags, expected in [
        ({"objective": "shuffle", "size": "base"}, (1e-5, 32, 10)),
        ({"objective": "first_char", "size": "L12-H768-A12"}, (5e-5, 32, 10)),
        ({"objective": "first_char", "size": "medium"}, (1e-4, 64, 10)),
        ({}, (5e-5, 64, 15)),
    ]:
        settings = resolved({"data": "corpus", **flags})
        assert (settings.lr, settings.batch_size, settings.epochs) == expected
        assert train.budget_of(settings, 6400).seconds == 5 * 86400
    assert settings.out == "runs/shuffle_random-small-corpus-seed1"
    assert train.budget_of(resolved({"data": "corpus", "steps": 10**7}), 64) == train.Budget(10**7, math.inf, 5)


@pytest.mark.parametrize(("steps", "warm_up"), [(1_000_000, 10_000), (10_000, 600)])
def test_the_schedule_is_the_usual_linear_one(steps, warm_up):
    optimizer = torch.optim.SGD([torch.zeros(1)])
    theirs = transformers.get_linear_schedule_with_warmup(optimizer, warm_up, steps).lr_lambdas[0]
    by_steps, by_time = train.Budget(steps, math.inf, 5), train.Budget(100 * steps, 2.0 * steps, 5)
    for step in range(0, steps, steps // 500):
        timed = Progress(step, seconds=2.0 * step)
        assert train.schedule(Progress(step), by_steps) == pytest.approx(theirs(step), abs=1.01 / warm_up)
        assert train.schedule(timed, by_time) == pytest.approx(theirs(step), abs=1.01 / warm_up)


def test_a_rehearsal_says_so_and_needs_no_network():
    done = script(ROOT / "train.py", "--size L1-H16-A1 --day-length 0.1s --data sample", HF_HUB_OFFLINE="1")
    first = done.stdout.splitlines()[0]
    assert done.returncode == 0 and "rehearsal" in first and "python data.py wikibooks" in first
    assert load("runs/shuffle_random-L1-H16-A1-sample-seed1/day5.pt")["rehearsal"]
    assert resolved({}).data == "sample"
    assert "--data" in refused(train.main, "--days 1")
    Path("corpora/wikibooks").mkdir(parents=True)
    assert resolved({}).data == "corpora/wikibooks"


def test_training_imports_neither_datasets_nor_nltk(corpus):
    Path("check.py").write_text("import sys, train; train.main(sys.argv[1:]); print(*sys.modules)")
    done = script("check.py", SMALL, "--steps 1 --data", corpus)
    assert done.returncode == 0 and not {"datasets", "nltk", "transformers"} & set(done.stdout.split())


def test_running_out_of_memory_names_the_flag(corpus):
    done = script(ROOT / "train.py", "--size L1-H10000000000000-A1 --data", corpus)
    assert done.returncode == 1 and len(done.stderr.splitlines()) == 1 and "--micro-batch-size" in done.stderr


# What each setting does.


def losses(folder):
    return [line["loss"] for line in log_of(folder)]


def test_the_precision_reaches_the_network(pretrain):
    full, half = (losses(pretrain(name, f"--steps 3 --dropout 0 --precision {name}")) for name in ("fp32", "bf16"))
    assert full != half and full == pytest.approx(half, rel=0.02)


def test_own_stop_words_give_the_labels(corpus):
    Path("stop.txt").write_text("kittens\n")
    settings = Settings("stop_word", "L1-H8-A1", batch_size=4, seq_len=32, rate=1.0, stop_words="stop.txt")
    session = set_up(settings, corpus)
    ids = torch.tensor(session.system.tokenizer.encode([" the kittens"]))
    assert session.system.corrupt(ids, torch.Generator())[1].tolist() == [[0, 1]]


def test_held_out_figures_are_those_of_the_network_without_dropout(corpus):
    settings = Settings("shuffle_random", "L1-H32-A2", batch_size=4, seq_len=32, micro_batch_size=3, dropout=0.5)
    session = set_up(settings, corpus)
    figures = train.evaluate(settings, session.network, session.held_out, Runtime("cpu", "fp32"))
    assert figures == evaluate(session.system, session.network, session.held_out, Runtime("cpu", "fp32"))
    assert session.network.training

    ids, mask, labels = session.held_out
    logits = session.network.eval()(ids, mask)[labels != IGNORE].detach()
    labels = labels[labels != IGNORE]
    hits = (logits.argmax(1) == labels).double()
    shares = labels.bincount() / len(labels)
    assert figures.pop("val_recall") == pytest.approx([float(hits[labels == kind].mean()) for kind in range(3)])
    assert figures == pytest.approx(
        {
            "val_loss": float(torch.nn.functional.cross_entropy(logits, labels)),
            "val_accuracy": float(hits.mean()),
            "val_prior_loss": float(-(shares * shares.log()).sum()),
            "val_rows": len(ids),
        },
        rel=1e-5,
    )


def test_a_second_head_reports_its_own_loss(corpus):
    session = set_up(Settings("mlm_sop", "L1-H32-A2", batch_size=4, seq_len=32), corpus)
    figures = evaluate(session.system, session.network, session.held_out, Runtime("cpu", "fp32"))
    assert figures["val_pair_loss"] == pytest.approx(math.log(2), abs=0.02)  # an untrained head guesses
