"""Subclasses written against the releases, by the routes of docs/adding-an-objective.md."""

import importlib
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from extras.words import WholeWordMasking
from helpers import ROOT, assert_same_weights, log_of, read_json, run, script
from support.seams.task import Inputs, Scored, Task

import finetune
import model
import train
from extras.encoders import ENCODERS
from extras.system import MaskedBatch, Outputs, System, count_scored, mean_losses  # noqa: F401
from extras.systems import SYSTEMS
from objectives import IGNORE, loss_sum, mlm
from support.checkpoint import Checkpoint  # noqa: F401
from support.cli import UserError  # noqa: F401
from support.runtime import Runtime  # noqa: F401
from support.tokenizer import Tokenizer  # noqa: F401
from tools import explain

SMALL = "--size L2-H32-A2 --seq-len 32 --batch-size 8 --lr 1e-3 --steps 4 --log-every 1 --precision fp32 --data"


class Unchanged(System):
    """Plain MLM."""


class WeightedBatch(NamedTuple):
    ids: torch.Tensor
    mask: torch.Tensor
    labels: torch.Tensor
    weights: torch.Tensor


class PaddedNetwork(model.MaskedLM):
    def forward(self, ids, mask, scored):
        return self.head(self.encoder(ids, mask)[scored & mask])


class OwnEverything(System):
    """MLM again, by way of its own batch, network and loss."""

    def network(self, encoder):
        return PaddedNetwork(encoder)

    def batch(self, rows, numbers, rng):
        ids, mask, labels = super().batch(rows, numbers, rng)
        return WeightedBatch(ids, mask, labels, torch.ones(ids.shape))

    def loss(self, network, part, whole, runtime):
        scored = part.labels != IGNORE
        logits, labels = network(runtime.send(part.ids), part.mask, scored), runtime.send(part.labels[scored])
        return part.weights.mean() * loss_sum(logits, labels) / count_scored(whole.labels), [(logits, labels)]


class Doubled(WholeWordMasking):
    def loss(self, network, part, whole, runtime):
        loss, outputs = super().loss(network, part, whole, runtime)
        return 2 * loss, outputs


@pytest.mark.parametrize("system", [Unchanged, OwnEverything])
def test_a_system_trains_as_the_task_that_it_repeats(corpus, monkeypatch, capsys, system):
    monkeypatch.setitem(SYSTEMS, "mlm_span", system)
    run(train.main, SMALL, corpus, "--objective mlm --dropout 0 --out plain")
    run(train.main, SMALL, corpus, "--objective mlm_span --dropout 0 --micro-batch-size 3 --compile --out own")
    assert "--compile is left out" in capsys.readouterr().err
    assert_same_weights("plain/day5.pt", "own/day5.pt", 1e-5)
    for key in ("loss", "val_loss", "val_accuracy", "val_rows"):
        assert log_of("own")[-1][key] == pytest.approx(log_of("plain")[-1][key], rel=1e-5)
    run(explain.main, "cat --objective mlm_span --tokenizer", corpus)
    assert "labels" in capsys.readouterr().out


def test_a_loss_laid_over_one_of_ours_is_used(corpus, monkeypatch):
    monkeypatch.setitem(SYSTEMS, "mlm_span", Doubled)
    for name in ("mlm_whole_word", "mlm_span"):
        run(train.main, SMALL, corpus, f"--objective {name} --out {name}")
    assert log_of("mlm_span")[0]["loss"] == pytest.approx(2 * log_of("mlm_whole_word")[0]["loss"])


class IndexedNetwork(model.MaskedLM):
    def forward(self, ids, mask, segments=None, scored=None):
        return self.head(self.encoder(ids, mask, segments, scored))


class SplitWork(Task):
    """MLM on the base that keeps --compile."""

    default_rate = 0.15

    def network(self, encoder):
        return IndexedNetwork(encoder)

    def corrupt(self, ids, rng):
        return mlm(ids, self.vocab, rng, self.rate)

    def pack(self, part, whole):
        return Inputs(ids=part.ids, rows=model.Packing.of(part.mask), scored=Scored.of(part.labels, part.mask))

    def loss_sums(self, network, inputs):
        logits = network(inputs.ids, inputs.rows, scored=inputs.scored.tokens)
        return [loss_sum(logits, inputs.scored.labels)], [(logits, inputs.scored.labels)]


def test_a_task_trains_as_the_objective_that_it_repeats(corpus, monkeypatch):
    monkeypatch.setitem(SYSTEMS, "mine", SplitWork)
    for name in ("mlm", "mine"):
        run(train.main, SMALL, corpus, f"--objective {name} --final-rate 0.4 --out {name}")
    assert_same_weights("mlm/day5.pt", "mine/day5.pt")


@pytest.mark.parametrize(
    ("former", "name"),
    [
        ("extras.bart extras.systems.bart", "Bart"),
        ("extras.distill extras.systems.distill", "Distillation"),
        ("extras.electra extras.systems.electra", "Electra"),
        ("extras.pairs extras.systems.pairs", "SentenceOrder"),
        ("extras.words extras.systems.words", "SpanMasking"),
        ("extras.sums extras.systems.sums", "Sum"),
        ("extras.masked extras.systems.masked", "MaskedTask"),
        ("extras.noise extras.systems.noise", "infill"),
        ("extras.repeated extras.systems.repeated", "REPEATED"),
        ("extras.convbert extras.encoders.convbert", "ConvEncoder"),
        ("extras.convolution extras.encoders.convolution", "RowConvolution"),
        ("extras.modern extras.encoders.modern", "ModernEncoder"),
        ("extras.modernbert extras.encoders.modernbert", "ModernBertEncoder"),
        ("extras.aiming extras.encoders.aiming", "aim_heads"),
        ("extras.rotary extras.encoders.rotary", "Rotation"),
        ("support.tokenizer support.corpus.tokenizer", "Tokenizer"),
        ("support.checkpoint support.weights.checkpoint", "encoder_of"),
    ],
)
def test_each_releases_module_name_gives_the_same_object(former, name):
    first, second = (getattr(importlib.import_module(module), name) for module in former.split())
    assert first is second


def test_extras_get_the_classes_of_the_running_script_and_no_twins(corpus):
    Path("my.py").write_text(
        "import sys\nfrom extras.system import Task\nfrom objectives import OBJECTIVES\n"
        "assert issubclass(Task, sys.modules['__main__'].PaperTask)\nMINE = OBJECTIVES['random']\n"
    )
    done = script(ROOT / "train.py", SMALL, corpus, "--objective my.py:MINE --out run")
    assert done.returncode == 0, done.stderr


class PaddingLayer(model.Layer):
    def attend(self, x, rows):
        assert torch.equal(rows.places(), rows.pack(rows.mask.cumsum(1)) - 1) and len(rows.real) == len(x)
        return model.self_attention(self.qkv(rows.pack(rows.pad(x))), rows, self.heads, self.dropout)


class OwnLayers(model.Encoder):
    def __init__(self, config):
        super().__init__(config, PaddingLayer)


class OwnForward(model.Encoder):
    def forward(self, ids, mask, segments=None, scored=None):
        states = mask[..., None] * super().forward(ids, mask, segments)
        return states if scored is None else states[scored & mask]


@pytest.mark.parametrize("encoder", [OwnLayers, OwnForward])
def test_an_encoder_trains_and_fine_tunes_as_the_one_that_it_repeats(corpus, pets, monkeypatch, encoder):
    monkeypatch.setitem(ENCODERS, "convbert", encoder)
    scores = []
    for arch in ("bert", "convbert"):
        run(train.main, SMALL, corpus, f"--objective mlm_sop --dropout 0 --arch {arch} --out {arch}")
        flags = f"--task custom --data pets --seeds 1 --lr 3e-3 --ckpt {arch}/day5.pt --out {arch}/out"
        run(finetune.main, flags)
        scores.append(read_json(f"{arch}/out/results.json")["tasks"]["custom"]["mean"])
    assert_same_weights("bert/day5.pt", "convbert/day5.pt", 1e-5)
    assert scores == [100, 100]
