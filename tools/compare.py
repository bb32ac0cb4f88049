"""Pretrain several objectives for one budget, fine-tune each, and report which wins: python -m tools.compare

Every job is a real train.py or finetune.py command, and those resume by themselves, so the same command continues an
interrupted study. The report covers all runs under --out, so several commands can add to one study.
"""

import itertools
import shlex
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import data
import finetune
import train
from extras.systems import OWN_FLAGS, SYSTEMS
from objectives import OBJECTIVES
from support import checkpoint, cli, pretrained, run_folder
from support.cli import UserError, option
from support.files import make_folder
from support.runtime import Runtime, choose_device
from tools import _report as report

__all__ = ["main"]

PAPER: dict[str, Any] = {
    "objectives": ("mlm", "shuffle", "random", "shuffle_random", "token_type", "first_char"),
    "sizes": ("base", "medium", "small"),
    "tasks": ("glue", "squad"),
    "baseline": ("google-bert/bert-base-uncased",),
    "every_day": True,
}
PASSED_TO_TRAIN = ("data", "days", "day_length", "epochs", "steps")

arguments = cli.checked(shlex.split, lambda words: True, "flags in quotes")


@dataclass(frozen=True)
class Settings:
    out: str = option(cli.REQUIRED, "the study's folder", cli.path)
    objectives: tuple[str, ...] = option(("mlm", "shuffle_random"), "to compare", [*OBJECTIVES, *SYSTEMS], nargs="+")
    sizes: tuple[str, ...] = option(("small",), "to pretrain each at", train.size_name, nargs="+")
    data: str = option(train.WIKIBOOKS, "a prepared corpus, or sample", cli.path)
    days: int | None = option(None, "as for train.py", cli.count)
    day_length: float | None = option(None, "as for train.py", cli.duration)
    epochs: float | None = option(None, "as for train.py", cli.positive)
    steps: int | None = option(None, "as for train.py", cli.count)
    pretrain_seeds: tuple[int, ...] = option((1,), "repeat each pretraining with these", cli.at_least(0), nargs="+")
    lrs: tuple[float, ...] = option((), "peak pretraining rates to try, a row each", cli.positive, nargs="+")
    ranks: int = option(1, "processes for each pretraining, through torchrun", cli.count)
    tasks: tuple[str, ...] = option(("glue",), "to fine-tune on", [*finetune.TASKS, "glue"], nargs="+")
    task_data: str | None = option(None, "finetune.py's --data (default: the Hub)", cli.path)
    seeds: tuple[int, ...] = option((), "of fine-tuning (default: finetune.py's)", cli.at_least(0), nargs="+")
    every_day: bool = option(False, "fine-tune every day's checkpoint, not only the last", bool)
    baseline: tuple[str, ...] = option((), "other models to fine-tune, as for --ckpt", cli.path, nargs="+")
    train_args: tuple[str, ...] = option((), 'more flags for train.py, as in "--recipe fast"', arguments)
    finetune_args: tuple[str, ...] = option((), 'more flags for finetune.py, as in "--epochs 3"', arguments)
    paper: bool = option(False, "the paper's whole grid: 18 runs of five days, and its upper bound", bool)
    dry_run: bool = option(False, "print the jobs by stage, and run nothing", bool)
    report_only: bool = option(False, "train nothing; report on what is there", bool)
    runs: tuple[str, ...] = option((), "more run or results folders to report on", cli.path, nargs="+")


class Job(NamedTuple):
    script: str
    flags: list[str]
    ranks: int = 1
    final: Path | None = None  # the file that says a pretraining is complete

    def command(self) -> list[str]:
        torchrun = ["-m", "torch.distributed.run", "--standalone", "--nproc_per_node", str(self.ranks)]
        return [sys.executable, *(torchrun if self.ranks > 1 else []), self.script, *self.flags]


def refuse_owned(name: str, words: Sequence[str], owned: Sequence[str]) -> None:
    for word in words:
        if word.partition("=")[0] in owned:
            raise UserError(f"{name} may not hold {word}: the study sets that itself (see --help)")


def for_objective(objective: str, words: Sequence[str]) -> list[str]:
    """Without the flags that belong to other objectives, such as --teacher."""
    kept, is_wanted = [], True
    for word in words:
        if word.startswith("--"):
            is_wanted = OWN_FLAGS.get(word[2:].partition("=")[0], objective) == objective
        kept += [word] * is_wanted
    return kept


def settle(flags: Sequence[str]) -> tuple[train.Settings, checkpoint.Checkpoint | None]:
    given = cli.parse(train.Settings, None, flags)
    init = pretrained.load(given["init"]) if "init" in given else None
    return train.settle(given, init), init


def plan(settings: Settings) -> tuple[list[Job], list[Job]]:
    """The pretraining jobs and the fine-tuning jobs. Within a stage, jobs can run in any order or side by side."""
    owned = ["--objective", "--size", "--seed", "--data", "--out", *["--lr"] * bool(settings.lrs)]
    refuse_owned("--train-args", settings.train_args, owned)
    refuse_owned("--finetune-args", settings.finetune_args, ["--task", "--ckpt", "--out", "--from-scratch"])
    shared = list(settings.train_args)
    for name in PASSED_TO_TRAIN:
        if (value := getattr(settings, name)) is not None:
            shared += [cli.flag(name), f"{value}s" if name == "day_length" else str(value)]
    tuning = ["--task", *settings.tasks, *settings.finetune_args]
    tuning += ["--data", settings.task_data] if settings.task_data else []
    tuning += ["--seeds", *map(str, settings.seeds)] if settings.seeds else []

    def tune(*flags: object) -> Job:
        return Job(finetune.__file__, [*tuning, "--ckpt", *map(str, flags)])

    pretrainings, tunings, untrained = dict[Path, Job](), list[Job](), dict[str, Job]()
    grid = itertools.product(settings.sizes, settings.objectives, settings.lrs or [None], settings.pretrain_seeds)
    for size, objective, lr, seed in grid:
        flags = ["--objective", objective, "--size", size, "--seed", str(seed), *for_objective(objective, shared)]
        flags += ["--lr", str(lr)] if lr else []
        run, _ = settle(flags)
        folder = Path(settings.out, "runs", Path(run.out).name + (f"-lr{lr:g}" if lr else ""))
        if folder not in pretrainings:
            final = folder / f"day{run.days}.pt"
            pretrainings[folder] = Job(train.__file__, [*flags, "--out", str(folder)], settings.ranks, final)
            tunings += [
                tune(folder / f"day{day}.pt") for day in range(1 if settings.every_day else run.days, run.days + 1)
            ]
            untrained.setdefault(run.size, tune(final, "--from-scratch"))
    folders = {name: Path(settings.out, "baselines", name.strip("./").replace("/", "--")) for name in settings.baseline}
    baselines = [tune(name, "--out", folder) for name, folder in folders.items()]
    cli.parse(finetune.Settings, None, tunings[0].flags)
    return list(pretrainings.values()), [*tunings, *untrained.values(), *baselines]


def check(settings: Settings, pretrainings: Sequence[Job], tunings: Sequence[Job]) -> None:
    """Set every job up as its command would, so that a mistake shows now and not after days."""
    with tempfile.TemporaryDirectory() as scratch:
        corpus = data.sample(Path(scratch)) if settings.data == "sample" else data.Corpus(settings.data)
        for job in pretrainings:
            run_settings, init = settle(job.flags)
            choose_device(run_settings.device, 0, settings.ranks)
            runtime = Runtime("cpu")
            runtime.ranks = settings.ranks
            run = train.set_up(run_settings, corpus, init, runtime)
            if (last := Path(run_settings.out, "last.pt")).exists():
                run_folder.check_same_run(last, checkpoint.read(last), run.record)
    given: dict[str, Any] = cli.parse(finetune.Settings, None, tunings[0].flags)
    choose_device(given.get("device", "auto"))
    source = train.snapshot(run)
    for task in finetune.task_names(settings.tasks):
        finetune.read_job(task, finetune.settle(given, task, source), source)
    for name in settings.baseline:
        pretrained.load(name)
    make_folder(Path(settings.out))


def execute(job: Job) -> None:
    """Run the job, passing on a request to stop so that it saves first."""
    process, stopping = subprocess.Popen(job.command()), []

    def forward(number: int, frame: object) -> None:
        stopping.append(number)
        process.send_signal(number)

    before = {number: signal.signal(number, forward) for number in (signal.SIGTERM, signal.SIGINT)}
    status = process.wait()
    for number, handler in before.items():
        signal.signal(number, handler)
    if stopping or status or (job.final and not job.final.exists()):
        raise UserError("the study stopped in the job above; the same command continues it")


def main(argv: Sequence[str] | None = None) -> None:
    words = list(sys.argv[1:] if argv is None else argv)
    for at in reversed(range(len(words) - 1)):  # argparse would take a value such as "--compile" for a flag of ours
        if words[at] in ("--train-args", "--finetune-args"):
            words[at : at + 2] = ["=".join(words[at : at + 2])]
    given = cli.parse(Settings, __doc__, words)
    settings = Settings(**(PAPER if given.get("paper") else {}) | given)
    out, more = Path(settings.out), [Path(folder) for folder in settings.runs]
    for folder in more:
        if not (folder / "config.json").exists() and not (folder / "results.json").exists():
            raise UserError(f"--runs {folder} holds neither a run's config.json nor a results.json")
    if not settings.report_only:
        pretrainings, tunings = plan(settings)
        if settings.dry_run:
            for stage, jobs in {"1, pretraining": pretrainings, "2, fine-tuning": tunings}.items():
                print(f"# stage {stage}: {len(jobs)} job(s), which can run side by side")
                print("\n".join(shlex.join(job.command()) for job in jobs))
            closing = ["--report-only", "--out", settings.out, *(["--runs", *settings.runs] if more else [])]
            print(f"# stage 3, the report\n{shlex.join(['python', '-m', 'tools.compare', *closing])}")
            return
        check(settings, pretrainings, tunings)
        for number, job in enumerate(jobs := [*pretrainings, *tunings], 1):
            print(f"\n# job {number} of {len(jobs)}: {Path(job.script).name} {shlex.join(job.flags)}")
            if not (job.final and job.final.exists()):
                execute(job)
    print(report.write(out, [*sorted(out.glob("runs/*")), *sorted(out.glob("baselines/*")), *more]))


if __name__ == "__main__":
    cli.run(main)
