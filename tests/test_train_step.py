"""The real step, with the meta device standing in for a GPU."""

import contextlib
import dataclasses
import sys

import pytest
import torch
from helpers import pairwise_grid, resolved, set_up, step_of
from stand_ins import AsCuda, Watch

import data
import finetune
import train
from extras.encoders import ENCODERS
from extras.objectives import SYSTEMS
from extras.pretraining.command import optimizer_for
from extras.pretraining.steps import Loss, Terms
from model import Config, Encoder, SequenceClassifier, TokenClassifier
from objectives import OBJECTIVES
from support import feed
from support.runtime import Runtime


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr(sys.modules["torch.optim.adam"], "_device_dtype_check_for_fused", lambda parameter: None)
    runtime = Runtime("cpu", "bf16")
    runtime.device = torch.device("cuda")
    monkeypatch.setattr(type(runtime), "autocast_dtype", None)  # AsCuda does its work
    runtime.flash = True
    return runtime


def watched(step, optimizer):
    """After one update, which makes the optimizer's state."""
    with AsCuda() as cuda:
        for weight in optimizer.parameters:
            weight.grad = torch.empty_like(weight)
        optimizer.step(1e-3, optimizer.gradient_norm())
        with Watch(cuda.pinned) as watch:
            step()
    return watch


def watched_pretraining(corpus, gpu, optimizer_of, precision="bf16", **given):
    settings = resolved({"data": str(corpus), "batch_size": 4, "seq_len": 32, "size": "L2-H32-A2"} | given)
    with torch.device("meta") if settings.size in ("small", "base") else contextlib.nullcontext():
        encoder = ENCODERS[settings.arch](
            Config.of_size(settings.size, data.Corpus(corpus).tokenizer.size, dropout=settings.dropout, segments=2)
        )
    run = set_up(dataclasses.replace(settings, size="L1-H8-A1"), corpus)
    network = run.system.network(encoder).to("meta")
    if settings.teacher:
        run.system.teacher_network.to("meta")
    gpu.precision = precision
    optimizer = optimizer_for(network, dataclasses.replace(settings, recipe=optimizer_of), gpu)
    flat = feed.flatten(step_of(run, gpu, 0))
    own_loss = None if settings.objective in OBJECTIVES else Terms()
    network = Loss(network, run.system) if own_loss else network
    return watched(
        lambda: train.train_step(network, optimizer, feed.unflatten(flat, gpu), 1e-3, gpu, own_loss), optimizer
    )


@pytest.mark.parametrize(
    ("name", "arch", "recipe"),
    pairwise_grid([*OBJECTIVES, *SYSTEMS, "mlm+shuffle_random+repeated"], ENCODERS, ["paper", "fast"]),
)
def test_a_step_makes_one_pinned_copy_and_never_waits(corpus, checkpoints, gpu, name, arch, recipe):
    teacher = {"teacher": str(checkpoints["mlm"])} if name == "distill" else {}
    watch = watched_pretraining(corpus, gpu, recipe, objective=name, arch=arch, **teacher)
    assert watch.copies == 1 and watch.launches["aten._flash_attention_backward"] >= 2
    assert data.Corpus(corpus).tokenizer.size % 64
    assert all(width % 64 == 0 for width in watch.product_widths if width > 256)  # only the vocabulary is that wide


@pytest.mark.parametrize("arch", ENCODERS)
def test_a_step_with_micro_batches_never_waits_on_an_older_card(corpus, gpu, arch):
    gpu.flash = False
    watch = watched_pretraining(corpus, gpu, "fast", "fp16", objective="mlm", arch=arch, micro_batch_size=2)
    assert watch.copies == 1 and not watch.launches["aten._flash_attention_forward"]


@pytest.mark.parametrize("arch", ENCODERS)
@pytest.mark.parametrize("head", ["cls", "mean", "span"])
def test_a_fine_tuning_step_never_waits(gpu, arch, head):
    encoder = ENCODERS[arch](Config.of_size("L2-H32-A2", 50))
    network = (TokenClassifier(encoder, 2) if head == "span" else SequenceClassifier(encoder, 3, head)).to("meta")
    optimizer = finetune.adamw(network, gpu)
    kind = finetune.Spans() if head == "span" else finetune.Classes()
    batch = finetune.training_batch([finetune.Feature([7] * n, 2, (1, 2) if head == "span" else 1) for n in (4, 9, 6)])
    watch = watched(
        lambda: finetune.train_step(network, optimizer, kind, feed.deliver(batch, gpu), 1e-3, gpu), optimizer
    )
    assert watch.copies == 1 and watch.launches["aten._flash_attention_backward"] == 2


@pytest.mark.parametrize(
    ("size", "recipe", "arch", "most"),
    [
        ("small", "paper", "bert", 215),
        ("small", "fast", "modernbert", 320),
        ("base", "fast", "modernbert", 640),
        ("small", "fast", "modern", 380),
        ("base", "fast", "modern", 770),
    ],
)
def test_a_step_stays_within_its_number_of_launches(corpus, gpu, size, recipe, arch, most):
    watch = watched_pretraining(corpus, gpu, recipe, size=size, recipe=recipe, arch=arch)
    print(f"{size}, {recipe}: {watch.launches.total()} launches and {watch.casts} casts")
    assert 0.9 * most < watch.launches.total() <= most


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: x + torch.ones(3), "mixed devices"),
        (lambda x: x.index_select(0, torch.tensor([1])), "mixed devices"),
        (lambda x: x.sum().item(), "a wait"),
        (lambda x: x[x > 0], "a wait"),
        (lambda x: x.cpu(), "a wait"),
        (lambda x: torch.ones(3).to(x.device, non_blocking=True), "unpinned"),
        (lambda x: torch.ones(3).pin_memory().to(x.device), "unpinned"),
    ],
)
def test_the_watch_catches_each_kind_of_mistake(mistake, message):
    with AsCuda() as cuda, Watch(cuda.pinned), pytest.raises(AssertionError, match=message):
        mistake(torch.ones(3, device="meta"))


def test_only_pinned_memory_is_copied_behind_the_program(monkeypatch):
    """A mask that stays on the CPU, as a library user passes it."""
    copies = []

    def to(tensor, device, non_blocking=False):
        copies.append((device.type, getattr(tensor, "was_pinned", False), non_blocking))
        return tensor

    def pin_memory(tensor):
        tensor.was_pinned = True
        return tensor

    encoder, ids = Encoder(Config.of_size("L1-H8-A1", 9)), torch.ones(2, 5, dtype=torch.int64)
    monkeypatch.setattr(torch.Tensor, "pin_memory", pin_memory)
    monkeypatch.setattr(torch.Tensor, "to", to)
    for kind in ("cuda", "mps"):
        elsewhere = type("Elsewhere", (torch.Tensor,), {"device": torch.device(kind)})
        SequenceClassifier(encoder, 2)(ids.as_subclass(elsewhere), ids == 1)
    assert set(copies) - {("cpu", False, False)} == {("cuda", True, True), ("mps", False, False)}
