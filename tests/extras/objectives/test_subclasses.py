"""A system and an encoder of one's own, by the routes of docs/objectives.md."""

import torch
from helpers import assert_same_weights, read_json, run

import finetune
import model
import train
from extras.encoders import ENCODERS
from extras.objectives import SYSTEMS
from extras.objectives.base import System
from objectives import loss_sum
from tools import explain

SMALL = "--size L2-H32-A2 --seq-len 32 --batch-size 8 --lr 1e-3 --steps 4 --log-every 1 --precision fp32 --data"


class WrittenOut(System):
    """MLM, with each method of a system written out."""

    def network(self, encoder):
        return model.MaskedLM(encoder)

    def batch(self, rows, numbers, rng, progress=0.0):
        ids = torch.from_numpy(rows.batch(numbers))
        corrupted, labels = self.corrupt(ids, rng, progress)
        return train.Batch(corrupted, ids != self.tokenizer.pad_id, labels)

    def counts(self, batch):
        return [train.count_scored(batch.labels)]

    def pack(self, batch):
        return train.MicroBatch(batch.ids, model.Packing.of(batch.mask), train.Scored.of(batch.labels, batch.mask))

    def loss_sums(self, network, micro):
        logits = network(micro.ids, micro.packing, scored=micro.scored.tokens)
        return [loss_sum(logits, micro.scored.labels)], [(logits, micro.scored.labels)]


def test_a_system_trains_as_the_objective_that_it_repeats_and_is_explained(corpus, monkeypatch, capsys):
    monkeypatch.setitem(SYSTEMS, "mine", WrittenOut)
    for name in ("mlm", "mine"):
        run(train.main, SMALL, corpus, f"--objective {name} --final-rate 0.4 --out {name}")
    assert_same_weights("mlm/day5.pt", "mine/day5.pt")
    run(explain.main, "cat --objective mine --tokenizer", corpus)
    assert "labels" in capsys.readouterr().out


class PaddingLayer(model.Layer):
    def attend(self, x, packing):
        return model.self_attention(self.qkv(packing.pack(packing.pad(x))), packing, self.heads, self.dropout)


class OwnLayers(model.Encoder):
    def __init__(self, config):
        super().__init__(config, PaddingLayer)


def test_an_encoder_trains_and_fine_tunes_as_the_one_that_it_repeats(corpus, pets, monkeypatch):
    monkeypatch.setitem(ENCODERS, "mine", OwnLayers)
    scores = []
    for arch in ("bert", "mine"):
        run(train.main, SMALL, corpus, f"--objective mlm_sop --dropout 0 --arch {arch} --out {arch}")
        flags = f"--task custom --data pets --seeds 1 --lr 3e-3 --ckpt {arch}/day5.pt --out {arch}/out"
        run(finetune.main, flags)
        scores.append(read_json(f"{arch}/out/results.json")["tasks"]["custom"]["mean"])
    assert_same_weights("bert/day5.pt", "mine/day5.pt", 1e-5)
    assert scores == [100, 100]
