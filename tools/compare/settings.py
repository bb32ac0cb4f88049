"""tools.compare's flags."""

import shlex
from dataclasses import dataclass
from typing import Any

import finetune
from extras.systems import choices, objective_name
from support import cli
from support.cli import option
from support.pretraining.settings import WIKIBOOKS, size_name

PAPER: dict[str, Any] = {
    "objectives": ("mlm", "shuffle", "random", "shuffle_random", "token_type", "first_char"),
    "sizes": ("base", "medium", "small"),
    "tasks": ("glue", "squad"),
    "baseline": ("google-bert/bert-base-uncased",),
    "every_day": True,
}

arguments = cli.checked(shlex.split, lambda words: True, "flags in quotes")
row = cli.checked(shlex.split, lambda words: objective_name(words[0]), "an objective and flags, in quotes")


@dataclass(frozen=True)
class Settings:
    out: str = option(cli.REQUIRED, "the study's folder", cli.path)
    objectives: tuple[str, ...] = option(
        ("mlm", "shuffle_random"), f"to compare: {choices()}", objective_name, nargs="+"
    )
    also: tuple[list[str], ...] = option((), 'rows with flags of their own, as "mlm --recipe paper"', row, nargs="+")
    sizes: tuple[str, ...] = option(("small",), "to pretrain each at", size_name, nargs="+")
    data: str = option(WIKIBOOKS, "a prepared corpus, or sample", cli.path)
    prepare: tuple[str, ...] = option((), 'make --data if it is missing: "my_text/ --tokenizer train"', arguments)
    days: int | None = option(None, "as for train.py", cli.count)
    day_length: float | None = option(None, "as for train.py", cli.duration)
    epochs: float | None = option(None, "as for train.py", cli.positive)
    steps: int | None = option(None, "as for train.py", cli.count)
    pretrain_seeds: tuple[int, ...] = option((1,), "repeat each pretraining with these", cli.at_least(0), nargs="+")
    lrs: tuple[float, ...] = option((), "peak pretraining rates to try, a row each", cli.positive, nargs="+")
    ranks: int = option(1, "processes for each pretraining, through torchrun", cli.count)
    pretrain_jobs: int = option(1, "pretrainings at a time, which share out the cores or GPUs", cli.count)
    turns: float | None = option(None, "pretrainings take turns this long, to share a machine's drift", cli.duration)
    tasks: tuple[str, ...] = option(("glue",), "to fine-tune on", [*finetune.TASKS, "glue"], nargs="+")
    task_data: str | None = option(None, "finetune.py's --data (default: the Hub)", cli.path)
    seeds: tuple[int, ...] = option((), "of fine-tuning (default: finetune.py's)", cli.at_least(0), nargs="+")
    jobs: int = option(1, "fine-tunings at a time, which share out the cores or GPUs", cli.count)
    every_day: bool = option(False, "score every day's checkpoint, not only the last", bool)
    baseline: tuple[str, ...] = option((), "other models to score, as for --ckpt", cli.path, nargs="+")
    train_args: tuple[str, ...] = option((), 'more flags for train.py, as in "--recipe fast"', arguments)
    finetune_args: tuple[str, ...] = option((), 'more flags for finetune.py, as in "--epochs 3"', arguments)
    paper: bool = option(False, "the paper's whole grid: 18 runs of five days, and its upper bound", bool)
    dry_run: bool = option(False, "print the jobs by stage, and run nothing", bool)
    report_only: bool = option(False, "train nothing; report on what is there", bool)
    runs: tuple[str, ...] = option((), "more run or results folders to report on", cli.path, nargs="+")
    probe: str | None = option(None, "probe on these CoNLL-U files; fine-tune only if --tasks is given too", cli.path)
    continue_from: str | None = option(None, "another study, whose runs go on for the budget given here", cli.path)
