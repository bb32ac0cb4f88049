import math
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same_weights, load, log_of, read_json, refused, run, torchrun

import finetune
import train
from extras import modern, muon
from model import Config, TokenClassifier
from objectives import OBJECTIVES
from tools import export

FAST = "--recipe fast --size L2-H32-A2 --seq-len 32 --batch-size 8 --precision fp32 --device cpu --data"


def encoder():
    torch.manual_seed(0)
    return modern.ModernEncoder(Config.of_size("L2-H16-A2", 50, dropout=0.0))


def plain_forward(network, ids):
    """One row, written with no packing: rotation as complex multiplication, and a 1-D convolution."""
    x = network.norm(network.tokens(ids) + network.segments.weight[0])
    turns = torch.polar(torch.ones(1), torch.arange(len(ids))[:, None] * 10_000 ** (-torch.arange(4) / 4))
    for layer in network.layers:
        x = x + F.conv1d(layer.mix_norm(x).T, layer.mix.weight[:, 0], padding=2, groups=16).T
        q, k, v = layer.qkv(layer.attention_norm(x)).view(-1, 3, 2, 8).permute(1, 2, 0, 3)
        q, k = (torch.complex(part[..., :4], part[..., 4:]) * turns for part in (q, k))
        weights = ((q @ k.conj().mT).real / 8**0.5).softmax(-1)
        x = x + layer.attention_out((weights @ v).transpose(0, 1).flatten(1))
        x = x + layer.down(F.gelu(layer.up(layer.feed_forward_norm(x))))
    return network.final_norm(x)


@pytest.mark.parametrize("lengths", [[9, 1, 5], [120, 3]])
def test_a_padded_batch_equals_each_row_alone(lengths):
    network = encoder()
    for weight in network.parameters():
        weight.data += 0.2 * torch.randn_like(weight)
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    ids = torch.randint(50, mask.shape)
    expected = torch.cat([plain_forward(network, row[:length]) for row, length in zip(ids, lengths, strict=True)])
    for output in (network(ids, mask)[mask], network(ids, mask, scored=mask)):
        torch.testing.assert_close(output, expected, atol=1e-4, rtol=0)


def test_muon_follows_pytorchs_and_skips_a_bad_step():
    network = TokenClassifier(encoder(), 3)
    ours = muon.Muon(network, 0.1, "fp32")
    copies = [torch.nn.Parameter(matrix.detach().clone()) for matrix in ours.matrices]
    theirs = torch.optim.Muon(copies, 0.01, weight_decay=0.1, adjust_lr_fn="match_rms_adamw")
    start = [matrix.detach().clone() for matrix in copies]
    for size in (1e-3, math.nan, 2e-3, 1e-3):
        for parameter in network.parameters():
            parameter.grad = size * torch.randn_like(parameter)
        for copy, matrix in zip(copies, ours.matrices, strict=True):
            copy.grad = matrix.grad.clone()
        ours.step(0.01)
        if not math.isnan(size):
            theirs.step()
    assert len(copies) == 8 and not any(matrix in ours.adam.state for matrix in ours.matrices)
    for before, copy, matrix in zip(start, copies, ours.matrices, strict=True):
        assert (matrix - copy).norm() < 0.05 * (copy - before).norm()  # PyTorch's works in bf16


@pytest.mark.parametrize("name", OBJECTIVES)
def test_every_objective_learns_and_resumes_bit_for_bit(corpus, name):
    flags = (FAST, corpus, f"--objective {name} --steps 30")
    run(train.main, *flags, "--out whole")
    for extra in ("--exit-after 0.001s", "--exit-after 0.001s", ""):
        run(train.main, *flags, "--out parts", extra)
    assert_same_weights("whole/day5.pt", "parts/day5.pt")
    assert log_of("whole")[-1]["val_loss"] < log_of("whole")[0]["val_loss"]


def test_two_ranks_then_fine_tuning_with_mean_pooling(corpus, pets):
    torchrun(2, FAST, corpus, "--steps 5")
    run(train.main, FAST, corpus, "--steps 5 --out one")
    final = Path("runs/shuffle_random-L2-H32-A2-patterns-seed1-fast/day5.pt")
    assert_same_weights(final, "one/day5.pt", 1e-3)
    assert (load(final)["arch"], load(final)["settings"]["dropout"]) == ("modern", 0)

    run(finetune.main, "--task custom --data pets --ckpt day5.pt --seeds 1 --lr 3e-3 --out out")
    merged = read_json("out/results.json")
    assert merged["model"]["pooling"] == "mean" and merged["tasks"]["custom"]["mean"] == 100
    assert "no stock transformers class" in refused(export.main, "day5.pt exported")
