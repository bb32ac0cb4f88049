"""Pretrain several objectives for one budget, fine-tune each, and report which wins: python -m tools.compare

Every job is a real data.py, train.py or finetune.py command, and the same command continues an interrupted study.
The report covers all runs under --out, so several commands can add to one study.
"""

import dataclasses
import itertools
import re
import shlex
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import data
import finetune
import train
from extras.systems import OWN_FLAGS, SYSTEMS
from objectives import OBJECTIVES
from support import checkpoint, cli, pretrained
from support.cli import UserError, option
from support.devices import choose_device
from support.files import digest, make_folder
from support.pretraining import run_folder
from support.runtime import Runtime
from tools import _report as report
from tools._jobs import Job, execute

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
row = cli.checked(shlex.split, lambda words: words[0] in {*OBJECTIVES, *SYSTEMS}, "an objective and flags, in quotes")


@dataclass(frozen=True)
class Settings:
    out: str = option(cli.REQUIRED, "the study's folder", cli.path)
    objectives: tuple[str, ...] = option(("mlm", "shuffle_random"), "to compare", [*OBJECTIVES, *SYSTEMS], nargs="+")
    also: tuple[list[str], ...] = option((), 'rows with flags of their own, as "mlm --recipe paper"', row, nargs="+")
    sizes: tuple[str, ...] = option(("small",), "to pretrain each at", train.size_name, nargs="+")
    data: str = option(train.WIKIBOOKS, "a prepared corpus, or sample", cli.path)
    prepare: tuple[str, ...] = option((), 'make --data if it is missing: "my_text/ --tokenizer train"', arguments)
    days: int | None = option(None, "as for train.py", cli.count)
    day_length: float | None = option(None, "as for train.py", cli.duration)
    epochs: float | None = option(None, "as for train.py", cli.positive)
    steps: int | None = option(None, "as for train.py", cli.count)
    pretrain_seeds: tuple[int, ...] = option((1,), "repeat each pretraining with these", cli.at_least(0), nargs="+")
    lrs: tuple[float, ...] = option((), "peak pretraining rates to try, a row each", cli.positive, nargs="+")
    ranks: int = option(1, "processes for each pretraining, through torchrun", cli.count)
    turns: float | None = option(None, "pretrainings take turns this long, to share a machine's drift", cli.duration)
    tasks: tuple[str, ...] = option(("glue",), "to fine-tune on", [*finetune.TASKS, "glue"], nargs="+")
    task_data: str | None = option(None, "finetune.py's --data (default: the Hub)", cli.path)
    seeds: tuple[int, ...] = option((), "of fine-tuning (default: finetune.py's)", cli.at_least(0), nargs="+")
    jobs: int = option(1, "fine-tunings at a time, which share out the cores or GPUs", cli.count)
    every_day: bool = option(False, "fine-tune every day's checkpoint, not only the last", bool)
    baseline: tuple[str, ...] = option((), "other models to fine-tune, as for --ckpt", cli.path, nargs="+")
    train_args: tuple[str, ...] = option((), 'more flags for train.py, as in "--recipe fast"', arguments)
    finetune_args: tuple[str, ...] = option((), 'more flags for finetune.py, as in "--epochs 3"', arguments)
    paper: bool = option(False, "the paper's whole grid: 18 runs of five days, and its upper bound", bool)
    dry_run: bool = option(False, "print the jobs by stage, and run nothing", bool)
    report_only: bool = option(False, "train nothing; report on what is there", bool)
    runs: tuple[str, ...] = option((), "more run or results folders to report on", cli.path, nargs="+")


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


def plan_corpus(settings: Settings) -> list[Job]:
    if not settings.prepare:
        return []
    if settings.data == "sample":
        raise UserError("--prepare needs a folder for the corpus: give --data another name than sample")
    refuse_owned("--prepare", settings.prepare, ["--out", "--overwrite"])
    cli.parse(data.Settings, None, settings.prepare)
    return [Job(data.__file__, [*settings.prepare, "--out", settings.data], final=Path(settings.data, "meta.json"))]


def plan_pretraining(settings: Settings) -> list[tuple[Job, train.Settings]]:
    owned = ["--objective", "--size", "--seed", "--data", "--out"]
    refuse_owned("--train-args", settings.train_args, [*owned, *["--lr"] * bool(settings.lrs)])
    refuse_owned("--also", [word for words in settings.also for word in words], owned)
    shared = list(settings.train_args)
    for name in PASSED_TO_TRAIN:
        if (value := getattr(settings, name)) is not None:
            shared += [cli.flag(name), f"{value}s" if name == "day_length" else str(value)]

    # A row is an objective, its own flags, and what those add to its folder's name.
    rates = [(["--lr", str(lr)], f"-lr{lr:g}") for lr in settings.lrs] or [([], "")]
    rows = [(objective, *rate) for objective in settings.objectives for rate in rates]
    rows += [(objective, own, folder_ending(own)) for objective, *own in settings.also]
    planned = {}
    for size, (objective, own, ending), seed in itertools.product(settings.sizes, rows, settings.pretrain_seeds):
        flags = ["--objective", objective, "--size", size, "--seed", str(seed), *for_objective(objective, shared), *own]
        run, _ = settle(flags)
        folder = Path(settings.out, "runs", Path(run.out).name + ending)
        job = Job(train.__file__, [*flags, "--out", str(folder)], settings.ranks, folder / f"day{run.days}.pt")
        planned[folder] = job, dataclasses.replace(run, out=str(folder))
    return list(planned.values())


def folder_ending(flags: Sequence[str]) -> str:
    """The flags' words, kept short. The digest tells apart what reads alike, such as 1e-3 and 1e+3."""
    words = re.findall(r"[\w.]+", " ".join(flags), re.ASCII)
    return f"-{'-'.join(words)[:60]}-{digest(list(flags))[:6]}" if flags else ""


def plan_fine_tuning(settings: Settings, runs: Sequence[train.Settings]) -> list[Job]:
    """For each run's last day or all its days, each size and architecture with no pretraining, and each baseline."""
    refuse_owned("--finetune-args", settings.finetune_args, ["--task", "--ckpt", "--out", "--from-scratch"])
    shared = [*settings.finetune_args, *(["--data", settings.task_data] if settings.task_data else [])]
    shared += ["--seeds", *map(str, settings.seeds)] if settings.seeds else []
    models, untrained = list[list[str]](), dict[tuple[str, str], list[str]]()
    for run in runs:
        days = range(1 if settings.every_day else run.days, run.days + 1)
        models += [[str(Path(run.out, f"day{day}.pt"))] for day in days]
        untrained.setdefault((run.size, run.arch), [*models[-1], "--from-scratch"])
    models += untrained.values()
    for name in dict.fromkeys(settings.baseline):
        models.append([name, "--out", str(Path(settings.out, "baselines", name.strip("./").replace("/", "--")))])
    # Side by side, a job for each task keeps every slot busy to the end.
    groups = [(task,) for task in finetune.task_names(settings.tasks)] if settings.jobs > 1 else [settings.tasks]
    jobs = [Job(finetune.__file__, ["--task", *tasks, *shared, "--ckpt", *own]) for own in models for tasks in groups]
    cli.parse(finetune.Settings, None, jobs[0].flags)
    return jobs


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
    given: dict[str, Any] = cli.parse(finetune.Settings, None, tunings[0].flags) | {"task": settings.tasks}
    choose_device(given.get("device", "auto"))
    source = run.snapshot()
    for task in finetune.task_names(settings.tasks):
        finetune.read_job(task, finetune.settle(given, task, source), source)
    for name in settings.baseline:
        pretrained.load(name)
    make_folder(Path(settings.out))


def pretrain(jobs: Sequence[Job], turn: float | None) -> None:
    """Never side by side: each run is to have the whole machine for its time."""
    if turn is None:
        return execute("pretraining", jobs)
    while unfinished := [job for job in jobs if job.final and not job.final.exists()]:
        leaving = [job._replace(flags=[*job.flags, "--exit-after", f"{turn}s"], final=None) for job in unfinished]
        execute("pretraining turn", leaving)


def main(argv: Sequence[str] | None = None) -> None:
    words = list(sys.argv[1:] if argv is None else argv)
    for at in reversed(range(len(words) - 1)):  # argparse would take a value such as "--compile" for a flag of ours
        if words[at] in ("--prepare", "--train-args", "--finetune-args"):
            words[at : at + 2] = ["=".join(words[at : at + 2])]
    given = cli.parse(Settings, __doc__, words)
    settings = Settings(**(PAPER if given.get("paper") else {}) | given)
    out, more = Path(settings.out), [Path(folder) for folder in settings.runs]
    for folder in more:
        if not (folder / "config.json").exists() and not (folder / "results.json").exists():
            raise UserError(f"--runs {folder} holds neither a run's config.json nor a results.json")
    if not settings.report_only:
        preparing, planned = plan_corpus(settings), plan_pretraining(settings)
        pretrainings, tunings = [job for job, _ in planned], plan_fine_tuning(settings, [run for _, run in planned])
        if settings.dry_run:
            for stage, jobs in {
                "0, the corpus": preparing,
                "1, pretraining": pretrainings,
                "2, fine-tuning": tunings,
            }.items():
                if jobs:
                    print(f"# stage {stage}: {len(jobs)} job(s), which can run side by side")
                    print("\n".join(shlex.join(job.command()) for job in jobs))
            closing = ["--report-only", "--out", settings.out, *(["--runs", *settings.runs] if more else [])]
            print(f"# stage 3, the report\n{shlex.join(['python', '-m', 'tools.compare', *closing])}")
            return
        execute("preparing", preparing)
        check(settings, pretrainings, tunings)
        pretrain(pretrainings, settings.turns)
        execute("fine-tuning", tunings, settings.jobs)
    print(report.write(out, [*sorted(out.glob("runs/*")), *sorted(out.glob("baselines/*")), *more]))


if __name__ == "__main__":
    cli.run(main)
