"""All that needs a GPU. `make gpu-check` runs it, with no network, nltk or datasets."""

import pytest
import torch
from helpers import load, log_of, read_json, run, set_up, step_of, torchrun

import finetune
import train
from extras.objectives import SYSTEMS
from extras.pretraining.command import optimizer_for
from extras.pretraining.settings import Settings
from extras.pretraining.steps import Loss, Terms
from model import Config
from support import feed, runtime
from support.cli import UserError
from support.optimizer import GPU_LAG, MAX_BAD_STEPS
from support.runtime import Runtime

pytestmark = pytest.mark.gpu
SMALL = "--size L2-H64-A2 --seq-len 32 --batch-size 8 --lr 1e-3 --steps 20 --log-every 1"


def assert_follows_the_cpu(corpus, common, own, ranks=1):
    run(train.main, SMALL, "--dropout 0 --data", corpus, common, "--device cpu --precision fp32 --out cpu")
    arguments = (SMALL, "--dropout 0 --data", corpus, common, "--device cuda --out gpu", own)
    said = run(train.main, *arguments) if ranks == 1 else torchrun(ranks, *arguments)
    cpu, gpu = log_of("cpu"), log_of("gpu")
    assert gpu[0]["loss"] == pytest.approx(cpu[0]["loss"], rel=0.02)
    assert gpu[-1]["val_loss"] == pytest.approx(cpu[-1]["val_loss"], rel=0.05)
    return said


@pytest.mark.parametrize(
    "case",
    ["mlm --micro-batch-size 4", "shuffle_random --recipe fast", "mlm+repeated"],
    ids=["accumulating", "fast", "sum"],
)
def test_cuda_graphs_pass_their_check_and_follow_the_cpu(corpus, capsys, case):
    assert_follows_the_cpu(corpus, f"--objective {case}", "--compile")
    assert "compiled and checked" in capsys.readouterr().err


def test_cuda_graphs_with_dropout(corpus, capsys):
    run(train.main, SMALL, "--objective mlm --compile --device cuda --out run --data", corpus)
    assert "compiled and checked" in capsys.readouterr().err and log_of("run")[-1]["loss"] < log_of("run")[0]["loss"]


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("size", ["L1-H32-A1", "small", "L1-H128-A1"])
def test_flash_attention_passes_its_check(precision, size):
    gpu = Runtime("cuda", precision)
    assert runtime.flash_works(Config.of_size(size, 9), gpu.device, gpu.precision) == runtime.has_flash(gpu.device)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("case", ["mlm", "shuffle_random", "mlm --recipe fast"])
def test_each_precision_follows_the_cpu(corpus, case, precision):
    assert_follows_the_cpu(corpus, f"--objective {case}", f"--precision {precision}")


@pytest.mark.parametrize("case", ["mlm_nsp", "electra", "bart", "distill", "mlm --arch convbert", "mlm --arch modern"])
def test_the_extras_follow_the_cpu(corpus, checkpoints, case):
    teacher = f" --teacher {checkpoints['mlm']}" if case == "distill" else ""
    assert_follows_the_cpu(corpus, f"--objective {case}{teacher}", "")


def test_two_gpus_share_muons_work(corpus):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    assert_follows_the_cpu(corpus, "--objective mlm --recipe fast", "--micro-batch-size 2", ranks=2)


def test_cuda_graphs_on_two_gpus(corpus):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    said = assert_follows_the_cpu(corpus, "--objective mlm", "--compile --micro-batch-size 2", ranks=2)
    assert "compiled and checked" in said and "failed its check" not in said


def test_a_run_moves_between_gpu_and_cpu(corpus):
    for flags in ("cuda --exit-after 0.001s", "cpu --exit-after 0.001s", "cuda"):
        run(train.main, SMALL, f"--recipe fast --out run --device {flags} --data", corpus)
    assert load("run/day5.pt")["step"] == len(log_of("run")) == 20


@pytest.mark.parametrize("name", ["mlm", "shuffle", "mlm+repeated", *SYSTEMS])
@pytest.mark.parametrize(
    ("arch", "recipe"), [("bert", "paper"), ("modernbert", "fast"), ("modern", "fast"), ("convbert", "paper")]
)
def test_a_step_never_waits_for_the_gpu(corpus, checkpoints, name, arch, recipe):
    gpu, teacher = Runtime("cuda"), str(checkpoints["mlm"]) if name == "distill" else None
    settings = Settings(name, "tiny", batch_size=4, seq_len=32, arch=arch, recipe=recipe, teacher=teacher)
    session = set_up(settings, corpus)
    gpu.tune(session.network.encoder.config)
    loss_of = Loss(session.network.to(gpu.device), session.system)
    optimizer = optimizer_for(session.network, session.settings, gpu)
    try:
        for step in range(2):
            delivered = feed.deliver(step_of(session, gpu, step), gpu)
            loss, _ = train.train_step(loss_of, optimizer, delivered, 1e-4, gpu, Terms())
            torch.cuda.set_sync_debug_mode("error")
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite().all()


def test_a_run_of_bad_gradients_is_seen_within_a_few_steps():
    network = torch.nn.Linear(1, 1, device="cuda")
    optimizer = optimizer_for(network, Settings(), Runtime("cuda", "fp32"))
    with pytest.raises(UserError, match="steps in a row"):
        for _ in range(MAX_BAD_STEPS + GPU_LAG):
            optimizer.backward(network(torch.full((1,), torch.inf, device="cuda")).sum())
            optimizer.step(0.1, optimizer.gradient_norm().clamp(min=1))
            optimizer.watch()


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_fine_tuning_learns_in_half_precision(checkpoints, pets, glue, precision):
    flags = f"--device cuda --precision {precision} --lr 3e-3 --epochs 30 --seeds 1 --out out --ckpt"
    run(finetune.main, flags, checkpoints["mlm"], "--task custom --data", pets)
    run(finetune.main, flags, checkpoints["mlm"], "--task squad --max-length 48 --data", glue)
    assert [task["mean"] for task in read_json("out/results.json")["tasks"].values()] == [100, 100]
