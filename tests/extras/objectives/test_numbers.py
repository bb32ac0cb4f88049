"""Objectives that predict a number, and the counts that one of them needs."""

import re
import shutil
from collections import Counter
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import ROOT, SMALL, log_of, refused, run

import data
import objectives
import train
from tools import explain

(FREQUENCY,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/objectives.md").read_text(), re.DOTALL)


def test_the_loss_is_the_squared_error_where_there_is_a_label():
    logits = torch.randn(2, 3, 1, requires_grad=True)
    labels = torch.tensor([[0.5, torch.nan, -3.0], [torch.nan, 2.0, objectives.IGNORE]])
    loss = objectives.loss_sum(logits, labels, is_number=True)
    scored = torch.tensor([[True, False, True], [False, True, False]])
    torch.testing.assert_close(loss, F.mse_loss(logits[..., 0][scored], labels[scored], reduction="sum"))
    assert torch.autograd.grad(loss, logits)[0][..., 0].ne(0).equal(scored)


def test_a_stored_corpus_gives_the_counts_of_its_training_part():
    corpus = data.Corpus(shutil.copytree(ROOT / "tests/fixtures/format-1/corpus", "corpus"))
    expected = Counter(corpus.tokens.tolist())
    for start, stop in corpus.meta["held_out"]:
        expected.subtract(corpus.tokens[start:stop].tolist())
    for _ in ("counted", "stored"):
        assert corpus.counts().tolist() == [expected[id] for id in range(corpus.tokenizer.size)]


@pytest.mark.parametrize("objective", ["mine.py:FREQUENCY", "mlm+mine.py:FREQUENCY+repeated"])
def test_the_documented_numeric_objective_is_learnt_alone_and_in_a_sum(corpus, capsys, objective):
    Path("mine.py").write_text(FREQUENCY)
    run(train.main, SMALL, "--steps 40 --days 1 --lr 2e-2 --out run --data", corpus, "--objective", objective)
    first, *_, last = log_of("run")
    prefix = "FREQUENCY_" if "+" in objective else ""
    assert last[f"val_{prefix}loss"] < first[f"{prefix}loss"] / 10 and f"val_{prefix}accuracy" not in last
    run(explain.main, "the,cat,had,the,owl --ckpt run/day1.pt --objective", objective)
    assert re.search(rf"{prefix}predicted[ .]+\d\.\d", capsys.readouterr().out)


def test_a_numeric_objective_in_the_table_is_scored_by_its_mean_over_the_tokens_with_a_label(corpus, monkeypatch):
    def ten(ids, vocab, rng):
        return ids, torch.where(vocab.is_text[ids] & (ids % 2 == 0), 10.0, torch.nan)

    monkeypatch.setitem(objectives.OBJECTIVES, "ten", objectives.Objective(ten, ("ten",), 1e-4, 1e-4))
    run(train.main, SMALL, "--objective ten --steps 1 --days 1 --out run --data", corpus)
    assert log_of("run")[0]["loss"] == pytest.approx(100, rel=0.05)


@pytest.mark.parametrize(
    ("labels", "rule"),
    [
        ("ids", "labels are floats"),
        ("ids.float()", "the label is NaN"),
        ("torch.where(vocab.is_text[ids], -torch.inf, torch.nan)", "infinite"),
    ],
)
def test_the_rules_of_a_numeric_objective_are_checked(corpus, labels, rule):
    header = "import torch\nfrom objectives import Objective\n"
    Path("mine.py").write_text(f"{header}A = Objective(lambda ids, vocab, rng: (ids, {labels}), ('x',), 1, 1)")
    assert rule in refused(train.main, SMALL, "--objective mine.py:A --steps 1 --data", corpus)
