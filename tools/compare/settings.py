"""A study's flags."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass

import train
from extras.finetuning.settings import TASK_CHOICES
from extras.objectives import choices, objective_name
from support import cli
from support.cli import Flags, UserError, option

PAPER: Flags = {
    "objectives": ("mlm", "shuffle", "random", "shuffle_random", "token_type", "first_char"),
    "sizes": ("base", "medium", "small"),
    "tasks": ("glue", "squad"),
    "baseline": ("google-bert/bert-base-uncased",),
    "every_day": True,
}

arguments = cli.checked(shlex.split, lambda words: True, "flags in quotes")
arm = cli.checked(shlex.split, lambda words: objective_name(words[0]), "an objective and flags, in quotes")
own_task = cli.checked(shlex.split, lambda words: re.fullmatch(r"\w[\w-]*", words[0]), "a name and flags, in quotes")
LADDER = "as for train.py. If you give several, each objective gets a whole run at each"


@dataclass(frozen=True)
class Settings:
    out: str = option(cli.REQUIRED, "the study's folder", cli.path)
    objectives: tuple[str, ...] = option(("mlm", "shuffle_random"), f"from {choices()}", objective_name, nargs="+")
    also: tuple[list[str], ...] = option((), 'more configurations, as "mlm --recipe paper"', arm, nargs="+")
    sizes: tuple[str, ...] = option(("small",), "the model sizes", train.size_name, nargs="+")
    data: str = option(train.Settings.data, "a prepared corpus, or sample", cli.path)
    prepare: tuple[str, ...] = option((), 'make --data if it is missing: "my_text/ --tokenizer train"', arguments)
    days: int | None = option(None, "as for train.py: the parts of a run, each with a checkpoint", cli.count)
    day_length: tuple[float, ...] = option((), LADDER, cli.duration, nargs="+")
    epochs: float | None = option(None, "as for train.py", cli.positive)
    steps: tuple[int, ...] = option((), LADDER, cli.count, nargs="+")
    pretrain_seeds: tuple[int, ...] = option((1,), "repeat each pretraining with these", cli.at_least(0), nargs="+")
    lrs: tuple[float, ...] = option((), "pretraining learning rates to compare, or to --tune", cli.positive, nargs="+")
    ranks: int = option(1, "processes for each pretraining, through torchrun", cli.count)
    pretrain_jobs: int = option(1, "pretrainings at a time, which share out the cores or GPUs", cli.count)
    turns: float | None = option(None, "runs take turns this long, so that slow spells hit all alike", cli.duration)
    tasks: tuple[str, ...] = option(
        ("glue",), "to fine-tune on (default: glue, unless --probe or --task-args)", TASK_CHOICES, nargs="+"
    )
    task_data: str | None = option(None, "finetune.py's --data (default: the Hub)", cli.path)
    seeds: tuple[int, ...] = option((), "the fine-tuning seeds (default: 1 to 5)", cli.at_least(0), nargs="+")
    jobs: int = option(1, "fine-tunings at a time, which share out the cores or GPUs", cli.count)
    every_day: bool = option(False, "score every day's checkpoint, not only the last", bool)
    baseline: tuple[str, ...] = option((), "other models to score, as for --ckpt", cli.path, nargs="+")
    train_args: tuple[str, ...] = option((), 'more flags for train.py, as in "--recipe fast"', arguments)
    finetune_args: tuple[str, ...] = option((), 'more flags for finetune.py, as in "--epochs 3"', arguments)
    paper: bool = option(False, "the paper's whole grid: 18 runs of five days, and BERT-base", bool)
    allow_edits: bool = option(False, "keep the runs and scores that are there, although you have edited code", bool)
    dry_run: bool = option(False, "print the jobs by stage, and run nothing", bool)
    report_only: bool = option(False, "train nothing; report on what is there", bool)
    runs: tuple[str, ...] = option((), "more run or results folders to report on", cli.path, nargs="+")
    probe: str | None = option(None, "probe on these CoNLL-U files; fine-tune only on tasks that you name", cli.path)
    continue_from: str | None = option(None, "another study, whose runs go on for the budget given here", cli.path)
    tune: float | None = option(None, "try each of --lrs on this share of the budget, and keep the best", cli.fraction)
    finetune_lrs: tuple[float, ...] = option((), "fine-tuning learning rates to choose among", cli.positive, nargs="+")
    task_args: tuple[list[str], ...] = option((), 'tasks with own flags: "ner --data wnut/"', own_task, nargs="+")


def read_flags(words: list[str], description: str | None = None) -> Settings:
    for at in reversed(range(len(words) - 1)):  # argparse would take a value such as "--compile" for a flag of ours
        if words[at] in ("--prepare", "--train-args", "--finetune-args"):
            words[at : at + 2] = ["=".join(words[at : at + 2])]
    flags = cli.parse(Settings, description, words)
    if flags.get("paper"):
        flags = PAPER | flags
    if "probe" in flags or "task_args" in flags:
        flags = {"tasks": ()} | flags
    flags = {"sizes": ()} | flags  # which leaves the size to train.py: that of --init, or else small
    if "continue_from" in flags:  # what is not given is as in that study
        flags = {"objectives": (), "pretrain_seeds": (), "data": ""} | flags
    settings = Settings(**flags)
    if settings.ranks > 1 and settings.pretrain_jobs > 1:
        raise UserError("--ranks and --pretrain-jobs both share out the machine: give only one of them")
    if settings.tune and len(set(settings.lrs)) < 2:
        raise UserError("--tune chooses among --lrs: give two or more")
    if len(settings.steps) > 1 and len(settings.day_length) > 1:
        raise UserError("a ladder has several --steps or several --day-length, but not both")
    return settings


def refuse_owned(name: str, words: Sequence[str], owned: Sequence[str]) -> None:
    for word in words:
        if word.partition("=")[0] in owned:
            raise UserError(f"{name} may not hold {word}: the study sets that itself (see --help)")
