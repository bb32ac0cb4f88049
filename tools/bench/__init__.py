"""Time whole training steps beside transformers: python -m tools.bench

Each contender is a process of its own, so that its peak memory is its own, and they take turns step by step, so that
a drift in the machine's speed falls on all alike. All get the same text, dropout, precision and optimizer settings.
Each turn has new batches, as training has: a step is slower the first time that it meets a shape.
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
from torch import Tensor

import data
import finetune
import train
from extras.huggingface import other_tokenizers
from extras.readers.benchmarks import GlueFiles, find_splits
from extras.readers.own_text import OwnReader
from extras.readers.splits import leave_out_unlabelled
from model import Config
from objectives import IGNORE, OBJECTIVES
from support import benchmarks, cli, files, sentences
from support import tokenizer as tokenizers
from support.cli import UserError, option
from support.files import Record
from support.runtime import PRECISIONS, Runtime, device_name
from tools.bench import contenders
from tools.bench.race import UNTIMED_TURNS, Work, compared, started, take_turns

__all__ = ["main"]

PRETRAINING = {  # the objective, and how full its sequences of 512 are; the paper's were 65% full
    "shuffle_random": ("shuffle_random", 0.65),
    "mlm": ("mlm", 0.65),
    "full_rows": ("shuffle_random", 1.0),
}
USUAL_CASES = (*PRETRAINING, "mrpc", "corruption", "prepare")
CASES = (*USUAL_CASES, "slow_corruption")
TINY = "--objective shuffle_random --size tiny --recipe fast --seq-len 128 --batch-size 16"  # for slow_corruption
SLOWED_TO = 0.8  # of a step


@dataclass(frozen=True)
class Settings:
    cases: tuple[str, ...] = option(USUAL_CASES, "what to time", CASES, nargs="+")
    size: str = option("small", "of the encoder", train.size_name)
    batch_size: int | None = option(None, "sequences a pretraining step (default: 32 on a GPU, else 8)", cli.count)
    rounds: int | None = option(None, "timed turns of each contender (default: 10 on a GPU, else 4)", cli.count)
    task_data: str | None = option(None, "a GLUE root, for the mrpc case (default: the Hub)", cli.path)
    text: str | None = option(None, "a file or folder of text, for the prepare case", cli.path)
    data: str | None = option(None, "a prepared corpus, for the slow_corruption case", cli.path)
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


def useful_flops(config: Config, ids: Tensor, objective: str) -> float:
    """The matrix products that the loss needs, forward and backward: none on padding or on unscored outputs."""
    _, labels = contenders.system_for(objective).corrupt(ids, torch.Generator())
    scored = int((labels != IGNORE).sum())
    lengths = (ids != contenders.PAD).sum(1).double()
    hidden = config.hidden
    qkv = 3 * hidden**2
    rest = hidden**2 + 2 * hidden * config.feed_forward
    linear = lengths.sum() * (config.layers * qkv + (config.layers - 1) * rest) + scored * rest
    attention = config.layers * 2 * hidden * lengths.square().sum()
    head = scored * hidden * (hidden + config.vocab_size) if objective == "mlm" else 0
    return 6 * float(linear + attention + head)


def pretraining(case: str, settings: Settings, runtime: Runtime, rounds: int, peak: float) -> list[Record]:
    objective, fill = PRETRAINING[case]
    is_gpu = runtime.device.type == "cuda"
    config = Config.of_size(settings.size, contenders.VOCAB_SIZE)
    batch_size = settings.batch_size or (32 if is_gpu else 8)
    repeats = 5 if is_gpu else 1  # sets in a turn. A GPU runs behind the program, so its turns are longer
    seeds = range(repeats * (rounds + UNTIMED_TURNS))
    sets = torch.stack([contenders.random_sequences(batch_size, fill, seed) for seed in seeds])
    lengths = (sets != contenders.PAD).sum(2).unflatten(0, (-1, repeats))  # (turns, repeats, sequences)
    all_tokens = lengths.sum((1, 2)).tolist()
    first_tokens = lengths[..., :: contenders.BATCHES].sum((1, 2)).tolist()
    sides = {  # the slowest takes only one batch of each set
        "plainbert": (contenders.our_pretraining, contenders.BATCHES, all_tokens),
        "transformers": (contenders.papers_pretraining, 1, first_tokens),
        "transformers, expert": (contenders.experts_pretraining, contenders.BATCHES, all_tokens),
    }
    entrants = {}
    for compiled in [False, True] if settings.compile else [False]:
        for name, (start, steps, tokens) in sides.items():
            work = Work(partial(start, config, objective, sets, compiled), repeats * steps, tokens)
            entrants[f"{name}, compiled" if compiled else name] = work
    flops_a_token = useful_flops(config, sets.flatten(0, 1), objective) / sum(all_tokens)
    rows = take_turns(entrants, runtime, rounds, "tokens/s")
    return [row | {"share_of_matrix_rate": flops_a_token * row["rate"] / peak} for row in rows]


def fine_tuning(settings: Settings, runtime: Runtime, rounds: int) -> list[Record]:
    tokenizer = other_tokenizers.load(settings.tokenizer)
    task = finetune.TASKS["mrpc"]
    folder = settings.task_data or str(benchmarks.download(task.name, "Give a local copy with --task-data DIR"))
    paths = find_splits(task.name, folder)
    examples = GlueFiles(task).read(paths, encoding=None)
    leave_out_unlabelled(examples, paths)
    features = finetune.Classes().features(
        examples["train"], tokenizer, finetune.Settings.max_length, for_training=True
    )
    stream = finetune.shuffled_batches(features, finetune.Settings.batch_size, seed=0)
    steps = 20 if runtime.device.type == "cuda" else 4
    turns: list[Any] = [[next(stream) for _ in range(steps)] for _ in range(rounds + UNTIMED_TURNS)]
    batches = [batch for turn in turns for batch in turn]
    grouped = [batch for turn in turns for batch in contenders.by_length(turn)]
    config = Config.of_size(settings.size, tokenizer.size)
    sides = {
        "plainbert": partial(contenders.our_fine_tuning, config, batches),
        "transformers, padded to 128": partial(contenders.their_fine_tuning, config, batches, "padded"),
        "transformers, dynamic padding": partial(contenders.their_fine_tuning, config, batches, "dynamic"),
        "transformers, expert": partial(contenders.their_fine_tuning, config, grouped, "expert"),
    }
    amounts = [sum(map(len, turn)) for turn in turns]
    entrants = {name: Work(start, steps, amounts) for name, start in sides.items()}
    return take_turns(entrants, runtime, rounds, "examples/s")


def slow_corruption(settings: Settings, rounds: int) -> list[Record]:
    """train.py itself, beside a copy whose corruption is slow. Both leave a core free, as a GPU leaves some."""
    if not settings.data:
        raise UserError("it needs --data CORPUS")
    flags = [*TINY.split(), "--data", settings.data, "--device", settings.device, "--precision", settings.precision]
    threads = max(1, torch.get_num_threads() - 1)
    with started(flags, threads) as plain:
        delay = SLOWED_TO * statistics.median(plain.turn()[1] for _ in range(rounds))
        with started(flags, threads, delay) as slowed:
            speeds = [{"plainbert": plain.turn()[0], "plainbert, slowed": slowed.turn()[0]} for _ in range(rounds)]
    return compared(speeds, "tokens/s")


def corruption() -> list[Record]:
    ids = contenders.random_sequences(8, 1.0)
    cpu = Runtime("cpu")
    rng = torch.Generator()
    times = {name: seconds_of(partial(contenders.system_for(name).corrupt, ids, rng), cpu, 50) for name in OBJECTIVES}
    return [{"contender": n, "rate": 1000 * statistics.median(t), "unit": "ms, 32 x 512"} for n, t in times.items()]


def preparation(settings: Settings) -> list[Record]:
    """The whole command, from launch to exit, beside the tokenizer alone on the same text, already in memory."""
    if not settings.text:
        raise UserError("it needs --text FOLDER")
    backend = other_tokenizers.load(settings.tokenizer).backend
    passages = [passage for source in OwnReader().open(settings.text, Path()) for passage in source.passages()]
    texts = ["".join(sentences.paragraphs(passage, False)) for passage in passages]
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, data.__file__, settings.text, "--tokenizer", settings.tokenizer, "--out", out]
        start = time.perf_counter()
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        middle = time.perf_counter()
    for at in range(0, len(texts), 256):
        backend.encode_batch_fast(texts[at : at + 256], add_special_tokens=False)
    times = {"plainbert": middle - start, "encode_batch_fast": time.perf_counter() - middle}
    size = sum(map(len, texts)) / 1e6
    ours = times["plainbert"]
    return [{"contender": n, "rate": size / t, "unit": "MB/s", "ratio": t / ours} for n, t in times.items()]


def show(case: str, row: Record) -> str:
    parts = [f"{case:16}{row['contender']:33}{row['rate']:10,.1f} {row['unit']:12}"]
    if row.get("peak_mb"):
        parts.append(f"{row['peak_mb']:6,.0f} MB")
    if "share_of_matrix_rate" in row:
        parts.append(f"{row['share_of_matrix_rate']:4.0%} of the matrix rate")
    if "gpu_idle" in row:
        parts.append(f"GPU {row['gpu_idle']:3.0%} idle")
    if "ratio" in row and row["contender"] != "plainbert":
        spread = " ({:.2f} to {:.2f})".format(*row["ratio_range"]) if "ratio_range" in row else ""
        parts.append(f"plainbert is {row['ratio']:.2f}x{spread}")
    return "  ".join(parts)


def main(argv: Sequence[str] | None = None) -> None:
    flags = cli.parse(Settings, __doc__, argv)
    settings = Settings(**flags)
    if not importlib.util.find_spec("transformers"):
        raise UserError("the benchmark needs its peer: pip install transformers")
    if settings.json:
        files.check_ours(Path(settings.json), r'(?s)\A\{\s*"hardware":.*"matrix_flops_per_second":', "--json")
    runtime = Runtime(settings.device, settings.precision)
    rounds = settings.rounds or (10 if runtime.device.type == "cuda" else 4)
    peak = matrix_rate(runtime)
    machine = f"{runtime.hardware()}, torch {torch.__version__}"
    print(f"{machine}, size {settings.size}; matrix rate {peak / 1e9:,.0f} GFLOP/s")

    cases: dict[str, Callable[[], list[Record]]] = {
        **{case: partial(pretraining, case, settings, runtime, rounds, peak) for case in PRETRAINING},
        "mrpc": partial(fine_tuning, settings, runtime, rounds),
        "corruption": corruption,
        "prepare": partial(preparation, settings),
        "slow_corruption": partial(slow_corruption, settings, rounds),
    }
    figures = {}
    for case in settings.cases:
        try:
            figures[case] = cases[case]()
        except UserError as error:
            if "cases" in flags or case in PRETRAINING:
                raise UserError(f"{case}: {error}") from None
            cli.note(f"{case} is left out: {error}")
        for row in figures.get(case, []):
            print(show(case, row))
        if settings.json:  # after each case, so that a benchmark that is stopped keeps those that it finished
            header = {"hardware": runtime.hardware(), "torch": str(torch.__version__), "settings": asdict(settings)}
            files.write_json(Path(settings.json), {**header, "matrix_flops_per_second": peak, "cases": figures})
