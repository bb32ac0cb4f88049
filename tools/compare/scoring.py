"""From a study's flags to the models that it scores, and to their finetune.py commands."""

import itertools
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

import finetune
from extras import checkpoints
from extras.finetuning import command
from extras.finetuning.settings import TASK_CHOICES
from extras.finetuning.settings import Settings as FineTuningSettings
from extras.readers.splits import data_path
from support import checkpoint, cli, files
from support.cli import UserError, note
from support.results import results_folder
from support.run_folder import read_config
from support.runtime import choose_device
from tools.compare.commands import Command
from tools.compare.pretraining import Planned
from tools.compare.rows import OWN_TASK
from tools.compare.runs import Run, chain_of
from tools.compare.settings import Settings, refuse_owned
from tools.probe import PROBES


class Candidate(NamedTuple):
    """A model to fine-tune or to probe."""

    ckpt: str
    out: Path
    is_pretrained: bool = False  # by the study
    fresh_as: tuple[object, ...] = ()  # what decides its fresh weights, if only the shape is taken from the checkpoint

    @property
    def flags(self) -> list[str]:
        flags = ["--ckpt", self.ckpt, "--out", str(self.out)]
        return [*flags, "--from-scratch"] if self.fresh_as else flags


class TaskGroup(NamedTuple):
    """What one command fine-tunes a model on."""

    flags: list[str]
    folder: str = ""  # within the model's results, for a custom task that has a name


def init_of(run: Planned) -> str | None:
    return chain_of({"settings": asdict(run.settings)})[0]["settings"]["init"]


def models_of(settings: Settings, runs: Sequence[Planned]) -> list[Candidate]:
    """Each run's last day or all its days; the models that the runs started from; each baseline."""
    models = []
    untrained: dict[tuple[object, ...], Path] = {}
    for planned in runs:
        job, run, _ = planned
        for day in range(1 if settings.every_day else run.days, run.days + 1):
            path = Path(run.out, f"day{day}.pt")
            if job.is_complete and not path.exists():
                note(f"{path} is gone, so it keeps the scores that it has and gets no others")
            else:
                models.append(Candidate(str(path), results_folder(path), is_pretrained=True))
        if not init_of(planned) and (not job.is_complete or path.exists()):
            untrained.setdefault((run.size, run.arch, run.recipe, run.data, run.seed), path)
    scored = {folder.parent for folder in Path(settings.out).glob("runs/*/*-scratch-results")}
    for was in (Run(folder, ()) for folder in sorted(scored) if read_config(folder)):  # any run serves, so these do
        key = tuple(was.settings[name] for name in ("size", "arch", "recipe", "data", "seed"))
        if key in untrained and was.weights.exists() and not was.is_outdated:
            untrained[key] = was.weights
    models += [Candidate(str(path), results_folder(path, True), False, key[:-1]) for key, path in untrained.items()]
    for name in dict.fromkeys([*settings.baseline, *filter(None, map(init_of, runs))]):
        folder = name.strip("./").replace("/", "--")
        if folder.replace("--", "/") != name:  # which would lose what tells ../m.pt from m.pt
            folder += f"-{files.digest(name)[:6]}"
        models.append(Candidate(name, Path(settings.out, "baselines", folder)))
    return models


def task_groups(settings: Settings) -> list[TaskGroup]:
    shared = [*settings.finetune_args, *(["--allow-edits"] if settings.allow_edits else [])]
    owned = ["--task", "--ckpt", "--out", "--from-scratch", *(["--lr"] if settings.finetune_lrs else [])]
    refuse_owned("--finetune-args", shared, owned)
    if settings.task_data:
        shared += ["--data", settings.task_data]
    if settings.seeds:
        shared += ["--seeds", *map(str, settings.seeds)]
    if settings.finetune_lrs:
        shared += ["--lr", *map(str, settings.finetune_lrs)]
    if settings.tasks and settings.jobs == 1 and not settings.task_args:
        return [TaskGroup(["--task", *settings.tasks, *shared])]  # one process serves them all

    groups = {task: TaskGroup(["--task", task, *shared]) for task in finetune.task_names(settings.tasks)}
    if len({name for name, *_ in settings.task_args}) < len(settings.task_args):
        raise UserError("--task-args names a task twice: give each its own name")
    for name, *own in settings.task_args:
        refuse_owned("--task-args", own, owned)
        if name in PROBES:
            raise UserError(f"--task-args: {name} is the name of a probe's scores, so give the task another")
        if name in TASK_CHOICES:
            groups |= {task: TaskGroup(["--task", task, *shared, *own]) for task in finetune.task_names([name])}
        else:
            groups[name] = TaskGroup(["--task", "custom", *shared, *own], OWN_TASK + name)
    return list(groups.values())


def fine_tunings(settings: Settings, models: Sequence[Candidate], runs: Sequence[Planned]) -> list[Command]:
    """Fresh weights come from the fine-tuning seeds, so they are needed only once."""
    distinct: dict[object, Candidate] = {}
    for model in models:
        distinct.setdefault(model.fresh_as or model, model)
    jobs = []
    dropout = dropout_of_the_start(runs)
    for model, group in itertools.product(distinct.values(), task_groups(settings)):
        flags = [*dropout, *group.flags, *model._replace(out=model.out / group.folder).flags]
        if not model.is_pretrained and 0 < len(settings.seeds) < len(settings.pretrain_seeds):
            flags += ["--seeds", *map(str, settings.pretrain_seeds)]  # as many replicates as the rest
        jobs.append(Command(finetune.__file__, flags))
    return jobs


def dropout_of_the_start(runs: Sequence[Planned]) -> list[str]:
    """For all models, if a run has another default than the model of its --init. That would pass for a gain."""
    for init, after in {(init_of(run), run.metadata.defaults.dropout) for run in runs if run.metadata}:
        if init and (before := checkpoints.load(init).defaults.dropout) != after:
            return ["--dropout", str(before)]
    return []


def device_of(settings: Settings) -> str:
    """The fine-tunings', which serves the probes too."""
    flags = cli.parse(FineTuningSettings, None, ["--task", "glue", "--ckpt", "any", *settings.finetune_args])
    return flags.get("device", "auto")


def check(settings: Settings, run: Planned) -> None:
    """Read every task and baseline. A dry run downloads none, and its jobs may be meant for other machines."""
    if not settings.dry_run and settings.probe:
        choose_device(device_of(settings))
    for group in task_groups(settings):
        flags = cli.parse(FineTuningSettings, None, [*group.flags, "--ckpt", run.settings.out])
        if not settings.dry_run:
            choose_device(flags.get("device", "auto"))
        if run.metadata and ("data" in flags or not settings.dry_run):
            for job in command.read_jobs(flags, run.metadata):
                if job.labelled("dev") and not job.unseen("dev"):
                    raise UserError(f"every text of {job.paths['dev'][0]} is in training, so it can pick no weights")
        elif "data" in flags:
            data_path(flags["data"])
    for name in settings.baseline:
        if checkpoint.find(name) or not settings.dry_run:
            checkpoints.load(name)
