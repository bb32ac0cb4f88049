"""From a study's settings to its jobs, and checking those before any is run."""

import functools
import itertools
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import data
import finetune
import train
from extras.systems import OWN_FLAGS
from support import cli
from support.cli import UserError
from support.devices import choose_device
from support.files import digest
from support.finetuning.jobs import read_jobs
from support.pretraining.launch import set_up
from support.pretraining.run_folder import read_last
from support.pretraining.settings import settle
from support.weights import pretrained
from support.weights.checkpoint import Checkpoint
from tools.compare.jobs import Job
from tools.compare.settings import Settings

PASSED_TO_TRAIN = ("data", "days", "day_length", "epochs", "steps")


class Pretraining(NamedTuple):
    flags: list[str]  # all but --out
    settings: train.Settings  # as train.py will settle them
    init: Checkpoint | None

    def day_file(self, day: int) -> Path:
        return Path(self.settings.out, f"day{day}.pt")

    def job(self, ranks: int) -> Job:
        flags = [*self.flags, "--out", self.settings.out]
        return Job(train.__file__, flags, ranks, final=self.day_file(self.settings.days))


class FineTuning(NamedTuple):
    jobs: list[Job]
    given: dict[str, Any]  # the first one's flags, parsed


def refuse_owned(name: str, words: Sequence[str], owned: Sequence[str]) -> None:
    for word in words:
        if word.partition("=")[0] in owned:
            raise UserError(f"{name} may not hold {word}: the study sets that itself (see --help)")


def for_objective(objective: str, words: Sequence[str]) -> list[str]:
    """Without the flags that belong to other objectives, such as --teacher."""
    kept = []
    is_wanted = True
    for word in words:
        if word.startswith("--"):
            is_wanted = OWN_FLAGS.get(word[2:].partition("=")[0], objective) == objective
        if is_wanted:
            kept.append(word)
    return kept


def plan_corpus(settings: Settings) -> list[Job]:
    if not settings.prepare:
        return []
    if settings.data == "sample":
        raise UserError("--prepare needs a folder for the corpus: give --data another name than sample")
    refuse_owned("--prepare", settings.prepare, ["--out", "--overwrite"])
    cli.parse(data.Settings, None, settings.prepare)
    return [Job(data.__file__, [*settings.prepare, "--out", settings.data], final=Path(settings.data, "meta.json"))]


def plan_pretraining(settings: Settings) -> list[Pretraining]:
    owned = ["--objective", "--size", "--seed", "--data", "--out"]
    refuse_owned("--also", [word for words in settings.also for word in words], owned)
    if settings.lrs:
        owned.append("--lr")
    refuse_owned("--train-args", settings.train_args, owned)
    shared = list(settings.train_args)
    for name in PASSED_TO_TRAIN:
        if (value := getattr(settings, name)) is not None:
            shared += [cli.flag(name), f"{value}s" if name == "day_length" else str(value)]

    # A row is an objective, its own flags, and what those add to its folder's name.
    rates = [(["--lr", str(lr)], f"-lr{lr:g}") for lr in settings.lrs] or [([], "")]
    rows = [(objective, *rate) for objective in settings.objectives for rate in rates]
    rows += [(objective, own, folder_ending(own)) for objective, *own in settings.also]
    load_once = functools.cache(pretrained.load)
    planned = {}
    for size, (objective, own, ending), seed in itertools.product(settings.sizes, rows, settings.pretrain_seeds):
        flags = ["--objective", objective, "--size", size, "--seed", str(seed), *for_objective(objective, shared), *own]
        given = cli.parse(train.Settings, None, flags)
        init = load_once(given["init"]) if "init" in given else None
        run = settle(given, init, train.paper_settings, functools.partial(run_folder, settings.out, ending))
        planned[run.out] = Pretraining(flags, run, init)
    return list(planned.values())


def run_folder(study: str, ending: str, name: str) -> str:
    return str(Path(study, "runs", name + ending))


def folder_ending(flags: Sequence[str]) -> str:
    """The flags' words, kept short. The digest tells apart what reads alike, such as 1e-3 and 1e+3."""
    words = re.findall(r"[\w.]+", " ".join(flags), re.ASCII)
    return f"-{'-'.join(words)[:60]}-{digest(list(flags))[:6]}" if flags else ""


def plan_fine_tuning(settings: Settings, runs: Sequence[Pretraining]) -> FineTuning:
    """For each run's last day or all its days, each size and architecture with no pretraining, and each baseline."""
    refuse_owned("--finetune-args", settings.finetune_args, ["--task", "--ckpt", "--out", "--from-scratch"])
    shared = list(settings.finetune_args)
    if settings.task_data:
        shared += ["--data", settings.task_data]
    if settings.seeds:
        shared += ["--seeds", *map(str, settings.seeds)]

    models: list[list[str]] = []
    untrained: dict[tuple[str, str], list[str]] = {}
    for run in runs:
        first_day = 1 if settings.every_day else run.settings.days
        models += [[str(run.day_file(day))] for day in range(first_day, run.settings.days + 1)]
        untrained.setdefault((run.settings.size, run.settings.arch), [*models[-1], "--from-scratch"])
    models += untrained.values()
    for name in dict.fromkeys(settings.baseline):
        models.append([name, "--out", str(Path(settings.out, "baselines", name.strip("./").replace("/", "--")))])

    groups = [settings.tasks]
    if settings.jobs > 1:  # a job for each task keeps every slot busy to the end
        groups = [(task.name,) for task in finetune.tasks_named(settings.tasks)]
    jobs = [Job(finetune.__file__, ["--task", *tasks, *shared, "--ckpt", *own]) for own in models for tasks in groups]
    return FineTuning(jobs, cli.parse(finetune.Settings, None, jobs[0].flags))


def check(settings: Settings, pretrainings: Sequence[Pretraining], tuning: FineTuning) -> None:
    """Set every job up as its command would, so that a mistake shows now and not after days."""
    with tempfile.TemporaryDirectory() as scratch:
        corpus = data.sample(Path(scratch)) if settings.data == "sample" else data.Corpus(settings.data)
        for planned in pretrainings:
            choose_device(planned.settings.device, 0, settings.ranks)
            run = set_up(planned.settings, corpus, planned.init, train.PaperTask, settings.ranks)
            read_last(run)
    asked = finetune.Settings(**tuning.given)
    choose_device(asked.device)
    read_jobs(finetune.tasks_named(settings.tasks), asked, tuning.given, run.snapshot(), finetune.GLUE_NAMES)
    for name in settings.baseline:
        pretrained.load(name)
