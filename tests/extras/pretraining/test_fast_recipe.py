import math
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same_weights, load, log_of, on_ranks, only, read_json, run

import finetune
import train
from extras import checkpoints as models
from extras.encoders import first_weights, modern, rotary
from extras.pretraining import fast
from model import Config, TokenClassifier
from objectives import OBJECTIVES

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


@pytest.mark.parametrize("head_size", [2, 5, 8])
def test_the_rotations_gradient(head_size):
    qkv = torch.randn(4, 3, 2, head_size, dtype=torch.float64, requires_grad=True)
    angles = rotary.rotary_angles(torch.arange(4), torch.linspace(1, 0.1, head_size // 2), head_size)
    assert torch.autograd.gradcheck(rotary.Rotation.apply, (qkv, *angles))


@pytest.mark.parametrize("shape", [(32, 32), (96, 32), (32, 128)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_stack_is_orthogonalised_as_the_polynomial_of_its_singular_values(shape, dtype):
    torch.manual_seed(0)
    u, _, v = torch.linalg.svd(torch.randn(4, *shape, dtype=torch.float64), full_matrices=False)
    s = torch.stack([torch.logspace(0, -decades, 32) for decades in (0, 1, 2, 7 if dtype == torch.float32 else 2)])
    s = s.double() * torch.tensor([1e-6, 1, 1e3, 1])[:, None]
    found = fast.orthogonalise((u * s[:, None] @ v).float(), dtype)
    s = s / s.norm(dim=1, keepdim=True)
    for _ in range(5):
        s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
    errors = (found - u * s[:, None] @ v).norm(dim=(1, 2)) / s.norm(dim=1)
    assert errors.max() < (0.01 if dtype == torch.float32 else 0.1)
    assert not fast.orthogonalise(torch.zeros(1, *shape), dtype).any()


@pytest.mark.parametrize(("count", "ranks", "shares"), [(4, 2, [2, 2]), (3, 2, [2, 1]), (2, 4, [1, 1, 0, 0])])
def test_ranks_share_the_matrices_out(monkeypatch, count, ranks, shares):
    matrices, real, done, sent = torch.randn(count, 8, 16), fast.orthogonalise, [], {}
    monkeypatch.setattr(fast, "orthogonalise", lambda mine, dtype: done.append(len(mine)) or real(mine, dtype))

    def gather(outputs, mine):
        sent[rank] = mine
        for other, share in sent.items():
            outputs[other].copy_(share)

    for rank in range(ranks):  # the last to call has heard from all
        group = SimpleNamespace(is_initialized=lambda: True, get_world_size=lambda: ranks, all_gather=gather)
        group.get_rank = lambda rank=rank: rank
        monkeypatch.setattr(fast, "dist", group)
        found = fast.orthogonalise_together(matrices, torch.float32)
    assert done == shares
    torch.testing.assert_close(found, real(matrices, torch.float32))


@pytest.mark.parametrize("tuning", [fast.BOLD, fast.CAUTIOUS])
def test_muon_follows_pytorchs_and_skips_a_bad_step(tuning):
    network = TokenClassifier(encoder(), 3)
    adam = torch.optim.AdamW(network.parameters(), weight_decay=0.1, fused=True)
    ours = fast.Muon(network, adam, "fp32", tuning)
    copies = [torch.nn.Parameter(matrix.detach().clone()) for matrix in ours.matrices]
    theirs = torch.optim.Muon(copies, 0.01, weight_decay=0.1, momentum=tuning.momentum, adjust_lr_fn="match_rms_adamw")
    start = [matrix.detach().clone() for matrix in copies]
    for size in (1e-3, math.nan, 2e-3, 1e-3):
        for parameter in network.parameters():
            parameter.grad = size * torch.randn_like(parameter)
        for copy, matrix in zip(copies, ours.matrices, strict=True):
            copy.grad = matrix.grad.clone()
        ours.step(0.01, clip=ours.gradient_norm().clamp(min=1))
        if not math.isnan(size):
            theirs.step()
    assert len(copies) == 8 and not any(matrix in ours.adam.state for matrix in ours.matrices)
    for before, copy, matrix in zip(start, copies, ours.matrices, strict=True):
        assert (matrix - copy).norm() < 0.05 * (copy - before).norm()  # PyTorch's works in bf16


def test_the_rate_stays_at_its_peak_until_the_last_two_fifths(pretrain):
    rates = [line["lr"] for line in log_of(pretrain("run", "--recipe fast --steps 20 --lr 1e-2"))]
    assert rates[1:] == pytest.approx([1e-2] * 12 + [1e-2 * left / 8 for left in range(7, 0, -1)])


def test_only_a_fresh_modern_encoder_gets_the_bold_settings(pretrain):
    def tuning(out, flags):
        return fast.Tuning(
            **load(pretrain(out, f"--recipe fast --steps 1 {flags}") / "last.pt")["resume"]["optimizer"]["tuning"]
        )

    assert tuning("fresh", "") == fast.BOLD
    assert tuning("bert", "--arch bert") == tuning("trained", "--init fresh/day5.pt") == fast.CAUTIOUS


def test_tokens_that_are_spelt_alike_start_near_each_other():
    torch.manual_seed(0)
    walked, talked, year, special = first_weights.spelling_vectors([" walked", " talked", "1984", None], 4096)
    assert F.cosine_similarity(walked, talked, dim=0) == pytest.approx(0.8, abs=0.05)
    assert F.cosine_similarity(walked, year, dim=0) == pytest.approx(0, abs=0.05) and not special.any()


def test_no_pretraining_starts_from_the_recipes_first_weights(pretrain):
    source = models.read(pretrain("run", "--recipe fast --steps 1 --lr 1e-9") / "day5.pt")
    for name, weight in models.encoder_of(source, fresh=True).named_parameters():
        first = source.weights[f"encoder.{name}"]
        assert weight.std().item() == pytest.approx(first.std().item(), rel=0.3, abs=1e-6), name


@pytest.mark.parametrize("name", OBJECTIVES)
def test_every_objective_learns_and_resumes_bit_for_bit(corpus, name):
    flags = (FAST, corpus, f"--objective {name} --steps 30 --days 1")
    run(train.main, *flags, "--out whole")
    for extra in ("--exit-after 0.001s --eval-every 1", "--exit-after 0.001s", ""):
        run(train.main, *flags, "--out parts", extra)
    assert_same_weights("whole/day1.pt", "parts/day1.pt")
    assert log_of("whole")[-1]["val_loss"] < log_of("parts")[0]["val_loss"]


def test_two_ranks_then_fine_tuning_with_mean_pooling(corpus, pets):
    on_ranks(2, FAST, corpus, "--steps 5 --lr 2.5e-3")
    run(train.main, FAST, corpus, "--steps 5 --lr 2.5e-3 --out one")
    final = Path("runs/shuffle_random-L2-H32-A2-patterns-seed1-fast/day5.pt")
    assert_same_weights(final, "one/day5.pt", 1e-3)
    assert (load(final)["arch"], load(final)["settings"]["dropout"]) == ("modern", 0)

    run(finetune.main, "--task custom --data pets --ckpt day5.pt --seeds 1 --out out")
    merged = read_json("out/results.json")
    assert merged["model"]["pooling"] == "mean" and merged["tasks"]["custom"]["mean"] == 100
    assert merged["tasks"]["custom"]["settings"]["lr"] == 4 * 0.3 * 2.5e-3  # it has few steps


def test_a_high_pretraining_rate_does_not_raise_that_of_fine_tuning_past_its_limit(pretrain):
    assert models.read(pretrain("run", "--recipe fast --steps 1 --lr 1e-2") / "day5.pt").defaults.lr == 1.5e-3


@pytest.mark.parametrize(("flags", "expected"), [("", 0.0), ("--dropout 0.2", 0.2), ("--from-scratch", 0.1)])
def test_fine_tuning_after_repeated_has_no_dropout_unless_told_otherwise(pretrain, tune, pets, flags, expected):
    path = pretrain("run", "--objective mlm+repeated --recipe fast --steps 1") / "day5.pt"
    settings = tune("--task custom --data pets --save-best --ckpt", path, flags)["tasks"]["custom"]["settings"]
    assert settings["dropout"] == load(only("out/*/*/*/best.pt"))["architecture"]["dropout"] == expected
