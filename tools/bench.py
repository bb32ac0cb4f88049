"""Time whole training steps beside transformers: python -m tools.bench

Each contender is a process of its own, so that its peak memory is its own, and they take turns step by step, so that
a drift in the machine's speed falls on all alike. All get the same rows, dropout, precision and optimiser settings.
"""

import importlib.util
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

import data
import finetune
import train
from model import Config
from objectives import IGNORE, OBJECTIVES
from support import benchmarks, cli, sentences
from support import tokenizer as tokenizers
from support.cli import UserError, option
from support.files import write_json
from support.runtime import PRECISIONS, Runtime, device_name
from support.sources import Reader
from tools import _contenders as contenders
from tools._contenders import Contender, Work

__all__ = ["main"]

PRETRAINING = {  # the objective, and how full its rows of 512 are; the paper's were 65% full
    "shuffle_random": ("shuffle_random", 0.65),
    "mlm": ("mlm", 0.65),
    "full_rows": ("shuffle_random", 1.0),
}
CASES = (*PRETRAINING, "mrpc", "corruption", "prepare")


@dataclass(frozen=True)
class Settings:
    cases: tuple[str, ...] = option(CASES, "what to time", CASES, nargs="+")
    size: str = option("small", "of the encoder", train.size_name)
    batch_size: int | None = option(None, "pretraining rows a step (default: 32 on a GPU, else 8)", cli.count)
    rounds: int | None = option(None, "timed turns of each contender (default: 10 on a GPU, else 4)", cli.count)
    task_data: str | None = option(None, "a GLUE root, for the mrpc case (default: the Hub)", cli.path)
    text: str | None = option(None, "a file or folder of text, for the prepare case", cli.path)
    tokenizer: str = option(tokenizers.ROBERTA, "for the mrpc and prepare cases")
    compile: bool = option(False, "also time both sides under torch.compile", bool)
    device: str = option("auto", "cpu, mps, cuda or cuda:N", device_name)
    precision: str = option("auto", "for all contenders", list(PRECISIONS))
    json: str | None = option(None, "also write the figures to this file", cli.path)


def seconds_of(action: Callable[[], object], runtime: Runtime, repeats: int) -> list[float]:
    times = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        action()
        runtime.wait_for_device()
        times.append(time.perf_counter() - start)
    return times[1:]


def matrix_rate(runtime: Runtime) -> float:
    """FLOPs a second of a large square product, at its best."""
    n = 8192 if runtime.device.type == "cuda" else 2048
    a = torch.randn(n, n, device=runtime.device, dtype=PRECISIONS[runtime.precision])
    return 2 * n**3 / min(seconds_of(lambda: a @ a, runtime, 8))


def useful_flops(config: Config, batch: train.Batch, is_mlm: bool) -> float:
    """The matrix products that the loss needs, forward and backward: none on padding or on unscored outputs."""
    lengths, scored, hidden = batch.mask.sum(1).double(), int((batch.labels != IGNORE).sum()), config.hidden
    qkv, rest = 3 * hidden**2, hidden**2 + 2 * hidden * config.feed_forward
    linear = lengths.sum() * (config.layers * qkv + (config.layers - 1) * rest) + scored * rest
    attention = config.layers * 2 * hidden * lengths.square().sum()
    return 6 * float(linear + attention + is_mlm * scored * hidden * (hidden + config.vocab_size))


def race(entrants: dict[str, Work], rounds: int, amount: float, unit: str) -> list[dict[str, Any]]:
    """Interleaved turns, of which the first warms up. Ratios are medians over the rounds of plainbert to each."""
    running = {name: Contender(work) for name, work in entrants.items()}
    turns = [{name: contender.turn() for name, contender in running.items()} for _ in range(rounds + 1)][1:]
    rows = []
    for name, contender in running.items():
        seconds = statistics.median(turn[name] for turn in turns)
        ratios = [turn[name] / turn["plainbert"] for turn in turns]
        row = {"contender": name, "seconds": seconds, "rate": amount / seconds, "unit": unit}
        row |= {"ratio": statistics.median(ratios), "ratio_range": [min(ratios), max(ratios)]}
        rows.append(row | {"peak_mb": contender.finish() / 2**20})
    return rows


def pretraining(case: str, settings: Settings, runtime: Runtime, rounds: int, peak: float) -> list[dict[str, Any]]:
    objective, fill = PRETRAINING[case]
    is_gpu, config = runtime.device.type == "cuda", Config.of_size(settings.size, contenders.VOCAB_SIZE)
    ids = contenders.random_rows(settings.batch_size or (32 if is_gpu else 8), fill)
    steps = 5 if is_gpu else 1  # a GPU runs behind the program, so its turns are longer
    work = partial(Work, config=config, device=settings.device, precision=runtime.precision, batches=[ids] * steps)
    entrants = {
        name + ", compiled" * compiled: work(partial(build, objective=objective, compiled=compiled))
        for compiled in ([False, True] if settings.compile else [False])
        for name, build in {
            "plainbert": contenders.our_pretraining,
            "transformers": contenders.their_pretraining,
        }.items()
    }
    batch = contenders.task_for(objective).corrupt(ids, torch.Generator())
    flops = steps * useful_flops(config, batch, objective == "mlm")
    rows = race(entrants, rounds, steps * int(batch.mask.sum()), "tokens/s")
    return [row | {"share_of_matrix_rate": flops / row["seconds"] / peak} for row in rows]


def fine_tuning(settings: Settings, runtime: Runtime, rounds: int) -> list[dict[str, Any]]:
    tokenizer, task = tokenizers.load(settings.tokenizer), finetune.TASKS["mrpc"]
    folder = settings.task_data or str(benchmarks.download("mrpc", "Give a local copy with --task-data DIR"))
    examples, _ = benchmarks.read_splits("mrpc", benchmarks.find_splits("mrpc", folder), task.classes)
    stream = finetune.shuffled_batches(finetune.encode(examples["train"], tokenizer, 128), task.batch_size, seed=0)
    batches = [next(stream) for _ in range(20 if runtime.device.type == "cuda" else 2)]
    config = Config.of_size(settings.size, tokenizer.size)
    work = partial(Work, config=config, device=settings.device, precision=runtime.precision, batches=batches)
    entrants = {
        "plainbert": work(contenders.our_fine_tuning),
        "transformers, padded to 128": work(partial(contenders.their_fine_tuning, width=128)),
        "transformers, dynamic padding": work(partial(contenders.their_fine_tuning, width=None)),
    }
    return race(entrants, rounds, sum(map(len, batches)), "examples/s")


def corruption() -> list[dict[str, Any]]:
    ids, cpu, rng = contenders.random_rows(32, 1.0), Runtime("cpu"), torch.Generator()
    times = {name: seconds_of(partial(contenders.task_for(name).corrupt, ids, rng), cpu, 50) for name in OBJECTIVES}
    return [{"contender": n, "rate": 1000 * statistics.median(t), "unit": "ms, 32 x 512"} for n, t in times.items()]


def preparation(settings: Settings) -> list[dict[str, Any]]:
    """The whole command, from launch to exit, beside the tokenizer alone on the same text, already in memory."""
    if not settings.text:
        raise UserError("it needs --text FOLDER")
    backend = tokenizers.load(settings.tokenizer).backend
    passages = [passage for source in Reader().open(settings.text, Path()) for passage in source.passages()]
    texts = ["".join(sentences.paragraphs(passage, False)) for passage in passages]
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, data.__file__, settings.text, "--tokenizer", settings.tokenizer, "--out", out]
        start = time.perf_counter()
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        middle = time.perf_counter()
    for at in range(0, len(texts), 256):
        backend.encode_batch_fast(texts[at : at + 256], add_special_tokens=False)
    times = {"plainbert": middle - start, "encode_batch_fast": time.perf_counter() - middle}
    size, ours = sum(map(len, texts)) / 1e6, times["plainbert"]
    return [{"contender": n, "rate": size / t, "unit": "MB/s", "ratio": t / ours} for n, t in times.items()]


def show(case: str, row: dict[str, Any]) -> str:
    parts = [f"{case:15}{row['contender']:31}{row['rate']:10,.1f} {row['unit']:12}"]
    if "peak_mb" in row:
        parts.append(f"{row['peak_mb']:6,.0f} MB")
    if "share_of_matrix_rate" in row:
        parts.append(f"{row['share_of_matrix_rate']:4.0%} of the matrix rate")
    if "ratio" in row and row["contender"] != "plainbert":
        spread = " ({:.2f} to {:.2f})".format(*row["ratio_range"]) if "ratio_range" in row else ""
        parts.append(f"plainbert is {row['ratio']:.2f}x{spread}")
    return "  ".join(parts)


def main(argv: Sequence[str] | None = None) -> None:
    given = cli.parse(Settings, __doc__, argv)
    settings = Settings(**given)
    if not importlib.util.find_spec("transformers"):
        raise UserError("the benchmark needs its peer: pip install transformers")
    runtime = Runtime(settings.device, settings.precision)
    rounds, peak = settings.rounds or (10 if runtime.device.type == "cuda" else 4), matrix_rate(runtime)
    print(
        f"{runtime.hardware()}, torch {torch.__version__}, size {settings.size}; matrix rate {peak / 1e9:,.0f} GFLOP/s"
    )

    cases: dict[str, Callable[[], list[dict[str, Any]]]] = {
        **{case: partial(pretraining, case, settings, runtime, rounds, peak) for case in PRETRAINING},
        "mrpc": partial(fine_tuning, settings, runtime, rounds),
        "corruption": corruption,
        "prepare": partial(preparation, settings),
    }
    figures = {}
    for case in settings.cases:
        try:
            figures[case] = cases[case]()
        except UserError as error:
            if "cases" in given or case in PRETRAINING:
                raise UserError(f"{case}: {error}") from None
            cli.note(f"{case} is left out: {error}")
        for row in figures.get(case, []):
            print(show(case, row))
    if settings.json:
        about = {"hardware": runtime.hardware(), "torch": str(torch.__version__), "settings": asdict(settings)}
        write_json(Path(settings.json), {**about, "matrix_flops_per_second": peak, "cases": figures})


if __name__ == "__main__":
    cli.run(main, memory_advice="lower --batch-size")
