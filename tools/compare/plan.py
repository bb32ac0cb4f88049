"""From a study's settings to its jobs, and checking those before any is run."""

import dataclasses
import functools
import itertools
import re
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import data
import finetune
import train
from extras.systems import OWN_FLAGS, parts
from support import cli
from support.cli import UserError, note
from support.devices import choose_device
from support.files import digest, read_json
from support.finetuning.jobs import read_jobs
from support.pretraining.launch import set_up
from support.pretraining.run_folder import read_last
from support.pretraining.settings import first_weights, settle, size_of
from support.weights import pretrained
from support.weights.checkpoint import Checkpoint
from tools.compare.jobs import Job
from tools.compare.results import holds_results
from tools.compare.settings import Settings
from tools.compare.study import Run, results_folder, traits

PASSED_TO_TRAIN = ("data", "days", "day_length", "epochs", "steps")


class Pretraining(NamedTuple):
    flags: list[str]  # all but --out
    settings: train.Settings  # as train.py will settle them
    init: Checkpoint | None

    def day_file(self, day: int) -> Path:
        return Path(self.settings.out, f"day{day}.pt")

    @property
    def has_ended(self) -> bool:
        """Also if its weights have been deleted since, and its scores kept."""
        final = self.day_file(self.settings.days)
        return final.exists() or (holds_results(results_folder(final)) and not final.with_name("last.pt").exists())

    def job(self, ranks: int) -> Job:
        flags = [*self.flags, "--out", self.settings.out]
        final = self.day_file(self.settings.days)
        if self.has_ended and not final.exists():
            final = results_folder(final)
        return Job(train.__file__, flags, ranks, final)


class Model(NamedTuple):
    """To fine-tune or to probe."""

    ckpt: str
    out: Path
    fresh_as: tuple[str, str] | None = None  # its size and architecture, if only those are taken from the checkpoint

    @property
    def flags(self) -> list[str]:
        flags = ["--ckpt", self.ckpt, "--out", str(self.out)]
        return [*flags, "--from-scratch"] if self.fresh_as else flags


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
            name = word[2:].partition("=")[0]
            is_wanted = OWN_FLAGS.get(name, objective) == objective
            if name == "loss-weights":
                is_wanted = len(parts.split(objective)) > 1
            elif name in ("rate", "final-rate"):
                is_wanted = objective != "repeated"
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
    owned = ["--objective", "--size", "--seed", "--data", "--out", "--continue-from"]
    refuse_owned("--also", [word for words in settings.also for word in words], owned)
    if settings.lrs:
        owned.append("--lr")
    refuse_owned("--train-args", settings.train_args, owned)
    shared = list(settings.train_args)
    for name in PASSED_TO_TRAIN:
        if value := getattr(settings, name):
            shared += [cli.flag(name), f"{value}s" if name == "day_length" else str(value)]

    load_once = functools.cache(pretrained.load)
    planned: dict[str, Pretraining] = {}
    for flags, ending in continued_rows(settings, shared) if settings.continue_from else fresh_rows(settings, shared):
        given = cli.parse(train.Settings, None, flags)
        init = first_weights(given, load_once)
        run = settle(given, init, train.paper_settings, functools.partial(run_folder, settings.out, ending))
        if run.out in planned and planned[run.out].settings.objective != run.objective:
            raise UserError(f"two objectives are called {parts.title(run.objective)}: rename one of the files")
        run = dataclasses.replace(run, out=twin_of(run) or run.out)
        planned[run.out] = Pretraining(flags, run, init)
    return list(planned.values())


def fresh_rows(settings: Settings, shared: list[str]) -> Iterator[tuple[list[str], str]]:
    """Each run's flags, and what its row's own flags add to the name of its folder."""
    rates = [(["--lr", str(lr)], f"-lr{lr:g}") for lr in settings.lrs] or [([], "")]
    rows = [(objective, *rate) for objective in settings.objectives for rate in rates]
    rows += [(objective, own, folder_ending(own)) for objective, *own in settings.also]
    for size, (objective, own, ending), seed in itertools.product(settings.sizes, rows, settings.pretrain_seeds):
        flags = ["--objective", objective, "--size", size, "--seed", str(seed), *for_objective(objective, shared), *own]
        yield flags, ending


def continued_rows(settings: Settings, shared: list[str]) -> Iterator[tuple[list[str], str]]:
    """The runs of the earlier study, or those of them that --objectives, --sizes and --pretrain-seeds pick."""
    earlier = Path(settings.continue_from or "")
    if earlier.resolve() == Path(settings.out).resolve():
        raise UserError("a continued study is a new one: give --out another folder than --continue-from")
    if settings.also or settings.lrs:
        raise UserError("--continue-from takes its rows from that study: leave --also and --lrs out")
    named = {parts.title(objective): objective for objective in settings.objectives}
    sizes = [size_of({"size": size}, None) for size in settings.sizes]
    is_found = False
    for config in sorted(earlier.glob("runs/*/config.json")):
        was = read_json(config)["settings"]
        title = parts.title(was["objective"])
        picks = [(title, named), (was["size"], sizes), (was["seed"], settings.pretrain_seeds)]
        if any(wanted and value not in wanted for value, wanted in picks):
            continue
        if parts.files(title) and not named:
            raise UserError(f"a study never runs a file by itself: list its --objectives, with {was['objective']}")
        final = config.with_name(f"day{was['days']}.pt")
        if not final.exists():
            raise UserError(f"{config.parent} has no {final.name} to continue from: finish that study first")
        is_found = True
        yield ["--continue-from", str(final), "--objective", named.get(title, title), *for_objective(title, shared)], ""
    if not is_found:
        raise UserError(f"--continue-from {earlier} has no such runs: it takes the --out of an earlier study")


def twin_of(run: train.Settings) -> str | None:
    """The folder in which the study has this run already, under another name for its corpus."""
    meta = Path(run.data, "meta.json")
    if Path(run.out).exists() or run.continue_from or not meta.exists():
        return None
    ours = traits(dataclasses.asdict(run), read_json(meta)["fingerprint"])
    for path in sorted(Path(run.out).parent.glob("*/config.json")):
        stored = Run(path.parent, read_json(path), days={})
        is_same_row = stored.traits == ours and stored.title == parts.title(run.objective) and not stored.lineage
        if is_same_row and stored.settings["seed"] == run.seed:
            return str(path.parent)
    return None


def run_folder(study: str, ending: str, name: str) -> str:
    return str(Path(study, "runs", name + ending))


def folder_ending(flags: Sequence[str]) -> str:
    """The flags' words, kept short. The digest tells apart what reads alike, such as 1e-3 and 1e+3."""
    words = re.findall(r"[\w.]+", " ".join(flags), re.ASCII)
    return f"-{'-'.join(words)[:60]}-{digest(list(flags))[:6]}" if flags else ""


def models_to_score(settings: Settings, runs: Sequence[Pretraining]) -> list[Model]:
    """Each run's last day or all its days; each size, architecture and seed with no pretraining; each baseline."""
    models = []
    untrained: dict[tuple[str, str, int], Model] = {}
    for run in runs:
        first_day = 1 if settings.every_day else run.settings.days
        for path in map(run.day_file, range(first_day, run.settings.days + 1)):
            if run.has_ended and not path.exists():
                note(f"{path} is gone, so it keeps the scores that it has and gets no others")
            else:
                models.append(Model(str(path), results_folder(path)))
        if not run.has_ended or path.exists():
            fresh = Model(str(path), results_folder(path, from_scratch=True), (run.settings.size, run.settings.arch))
            untrained.setdefault((run.settings.size, run.settings.arch, run.settings.seed), fresh)
    models += untrained.values()
    for name in dict.fromkeys(settings.baseline):
        models.append(Model(name, Path(settings.out, "baselines", name.strip("./").replace("/", "--"))))
    return models


def fine_tuning_flags(settings: Settings) -> list[str]:
    """Those that all jobs share."""
    refuse_owned("--finetune-args", settings.finetune_args, ["--task", "--ckpt", "--out", "--from-scratch"])
    shared = list(settings.finetune_args)
    if settings.task_data:
        shared += ["--data", settings.task_data]
    if settings.seeds:
        shared += ["--seeds", *map(str, settings.seeds)]
    cli.parse(finetune.Settings, None, ["--task", "glue", "--ckpt", "any", *shared])
    return shared


def plan_fine_tuning(settings: Settings, models: Sequence[Model]) -> list[Job]:
    """Fresh weights come from the fine-tuning seeds, so each size and architecture needs them only once."""
    shared = fine_tuning_flags(settings)
    groups = [settings.tasks] if settings.tasks else []
    if settings.jobs > 1:  # a job for each task keeps every slot busy to the end
        groups = [(task.name,) for task in finetune.tasks_named(settings.tasks)]
    distinct: dict[Any, Model] = {}
    for model in models:
        distinct.setdefault(model.fresh_as or model, model)
    jobs = []
    for model, tasks in itertools.product(distinct.values(), groups):
        flags = ["--task", *tasks, *shared, *model.flags]
        if model.fresh_as and 0 < len(settings.seeds) < len(settings.pretrain_seeds):  # as many replicates as the rest
            flags += ["--seeds", *map(str, settings.pretrain_seeds)]
        jobs.append(Job(finetune.__file__, flags))
    return jobs


def check(settings: Settings, pretrainings: Sequence[Pretraining]) -> None:
    """Set every job up as its command would, so that a mistake shows now and not after days."""
    with tempfile.TemporaryDirectory() as scratch:
        for planned in pretrainings:
            name = planned.settings.data
            corpus = data.sample(Path(scratch)) if name == "sample" else data.Corpus(name)
            choose_device(planned.settings.device, 0, settings.ranks)
            run = set_up(planned.settings, corpus, planned.init, train.PaperTask, settings.ranks)
            read_last(run)
    if settings.tasks:
        flags = ["--task", *settings.tasks, *fine_tuning_flags(settings), "--ckpt", run.settings.out]
        given = cli.parse(finetune.Settings, None, flags)
        asked = finetune.Settings(**given)
        choose_device(asked.device)
        read_jobs(finetune.tasks_named(settings.tasks), asked, given, run.snapshot(), finetune.GLUE_NAMES)
    for name in settings.baseline:
        pretrained.load(name)
