"""A study's flags, the commands that they stand for, and checking those before any is run."""

import functools
import itertools
import re
import shlex
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import data
import finetune
import train
from extras.continuing import Start
from extras.systems import choices, objective_name, parts
from support import checkpoint, cli, files, upgrade
from support.budget import LIMITS
from support.cli import UserError, note, option
from support.results import results_folder
from support.run_folder import kept_settings, read_config, title
from support.runtime import Runtime, choose_device
from tools.compare.commands import Command
from tools.compare.study import OWN_TASK, StoredRun, first_config, holds_results, traits
from tools.probe import PROBES

PAPER: dict[str, Any] = {
    "objectives": ("mlm", "shuffle", "random", "shuffle_random", "token_type", "first_char"),
    "sizes": ("base", "medium", "small"),
    "tasks": ("glue", "squad"),
    "baseline": ("google-bert/bert-base-uncased",),
    "every_day": True,
}

arguments = cli.checked(shlex.split, lambda words: True, "flags in quotes")
arm = cli.checked(shlex.split, lambda words: objective_name(words[0]), "an objective and flags, in quotes")
task_name = re.compile(rf"(?!({'|'.join(PROBES)})$)\w[\w-]*").fullmatch
own_task = cli.checked(shlex.split, lambda words: task_name(words[0]), "a name of letters and flags, in quotes")


@dataclass(frozen=True)
class Settings:
    out: str = option(cli.REQUIRED, "the study's folder", cli.path)
    objectives: tuple[str, ...] = option(("mlm", "shuffle_random"), f"from {choices()}", objective_name, nargs="+")
    also: tuple[list[str], ...] = option((), 'arms with flags of their own, as "mlm --recipe paper"', arm, nargs="+")
    sizes: tuple[str, ...] = option(("small",), "to pretrain each at", train.size_name, nargs="+")
    data: str = option(train.Settings.data, "a prepared corpus, or sample", cli.path)
    prepare: tuple[str, ...] = option((), 'make --data if it is missing: "my_text/ --tokenizer train"', arguments)
    days: int | None = option(None, "as for train.py", cli.count)
    day_length: float | None = option(None, "as for train.py", cli.duration)
    epochs: float | None = option(None, "as for train.py", cli.positive)
    steps: int | None = option(None, "as for train.py", cli.count)
    pretrain_seeds: tuple[int, ...] = option((1,), "repeat each pretraining with these", cli.at_least(0), nargs="+")
    lrs: tuple[float, ...] = option((), "peak pretraining rates: an arm each, or see --tune", cli.positive, nargs="+")
    ranks: int = option(1, "processes for each pretraining, through torchrun", cli.count)
    pretrain_jobs: int = option(1, "pretrainings at a time, which share out the cores or GPUs", cli.count)
    turns: float | None = option(None, "pretrainings take turns this long, to share a machine's drift", cli.duration)
    tasks: tuple[str, ...] = option(("glue",), "to fine-tune on", finetune.TASK_CHOICES, nargs="+")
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
    tune: float | None = option(None, "each arm tries --lrs on this share of its budget, then the best", cli.fraction)
    finetune_lrs: tuple[float, ...] = option((), "each arm's is chosen on a slice of train", cli.positive, nargs="+")
    task_args: tuple[list[str], ...] = option((), 'tasks with own flags: "ner --data wnut/"', own_task, nargs="+")


class PlannedRun(NamedTuple):
    job: Command
    settings: train.Settings  # as train.py will resolve them
    start: Start | None  # what --init or --continue-from names


class Model(NamedTuple):
    """To fine-tune or to probe."""

    ckpt: str
    out: Path
    fresh_as: tuple[str, str] | None = None  # its size and architecture, if only those are taken from the checkpoint
    defaults: tuple[str, ...] = ()  # for fine-tuning, in place of the checkpoint's own
    arm: train.Settings | None = None  # equal for the models that share one search for their fine-tuning's rate

    @property
    def flags(self) -> list[str]:
        flags = ["--ckpt", self.ckpt, "--out", str(self.out)]
        return [*flags, "--from-scratch"] if self.fresh_as else flags


class TaskGroup(NamedTuple):
    """What one command fine-tunes a model on."""

    tasks: tuple[str, ...]
    flags: list[str]
    folder: str = ""  # within the model's results, for a custom task that has a name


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
            is_wanted = cli.owners(train.Settings).get(name, objective) == objective
            if name == "loss-weights":
                is_wanted = len(parts.split(objective)) > 1
            elif name in ("rate", "final-rate"):
                is_wanted = objective != "repeated"
        if is_wanted:
            kept.append(word)
    return kept


def plan_corpus(settings: Settings) -> list[Command]:
    if not settings.prepare:
        return []
    if settings.data == "sample":
        raise UserError("--prepare needs a folder for the corpus: give --data another name than sample")
    refuse_owned("--prepare", settings.prepare, ["--out", "--overwrite"])
    cli.parse(data.Settings, None, settings.prepare)
    return [Command(data.__file__, [*settings.prepare, "--out", settings.data], final=Path(settings.data, "meta.json"))]


def plan_pretraining(settings: Settings) -> list[PlannedRun]:
    owned = ["--objective", "--size", "--seed", "--data", "--out", "--continue-from"]
    refuse_owned("--also", [word for words in settings.also for word in words], owned)
    if settings.lrs:
        owned.append("--lr")
    refuse_owned("--train-args", settings.train_args, owned)
    shared = list(settings.train_args)
    for name in ["data", "days", *LIMITS]:
        if value := getattr(settings, name):
            shared += [cli.flag(name), f"{value}s" if name == "day_length" else str(value)]

    load_once = functools.cache(checkpoint.load)
    arms = continued_arms(settings, shared) if settings.continue_from else fresh_arms(settings, shared)
    planned: dict[str, PlannedRun] = {}
    for flags, ending in arms:
        typed = cli.parse(train.Settings, None, flags)
        start = Start.of(typed, load_once) if typed.keys() & {"init", "continue_from"} else None
        run = train.with_defaults(typed, start)
        run = replace(run, out=str(Path(settings.out, "runs", Path(run.out).name + ending)))
        run = replace(run, out=twin_of(run) or run.out)
        run = replace(run, **kept_settings(asdict(run), typed, train.RESULT_FLAGS))
        if run.out in planned and planned[run.out].settings.objective != run.objective:
            raise UserError(f"two objectives are called {title(run.objective)}: rename one of the files")
        job = Command(train.__file__, [*flags, "--out", run.out], settings.ranks, final_file(run))
        planned[run.out] = PlannedRun(job, run, start)
    return list(planned.values())


def fresh_arms(settings: Settings, shared: list[str]) -> Iterator[tuple[list[str], str]]:
    """Each run's flags, and what its arm's own flags add to the name of its folder."""
    rates = [(["--lr", str(lr)], f"-lr{lr:g}") for lr in settings.lrs] or [([], "")]
    arms = [(objective, *rate) for objective in settings.objectives for rate in rates]
    arms += [(objective, own, folder_ending(own)) for objective, *own in settings.also]
    sizes = [["--size", size] for size in settings.sizes] or [[]]
    for size, (objective, own, ending), seed in itertools.product(sizes, arms, settings.pretrain_seeds):
        flags = ["--objective", objective, *size, "--seed", str(seed), *for_objective(objective, shared), *own]
        yield flags, ending


def continued_arms(settings: Settings, shared: list[str]) -> Iterator[tuple[list[str], str]]:
    """The runs of the earlier study, or those of them that --objectives, --sizes and --pretrain-seeds pick."""
    earlier = Path(settings.continue_from or "")
    if earlier.resolve() == Path(settings.out).resolve():
        raise UserError("a continued study is a new one: give --out another folder than --continue-from")
    if settings.also or settings.lrs:
        raise UserError("--continue-from takes its arms from that study: leave --also and --lrs out")
    named = {title(objective): objective for objective in settings.objectives}
    sizes = [train.usual_name(size) for size in settings.sizes]
    is_found = False
    for config in sorted(earlier.glob("runs/*/config.json")):
        was = read_config(config.parent)["settings"]
        name = title(was["objective"])
        picks = [(name, named), (was["size"], sizes), (was["seed"], settings.pretrain_seeds)]
        if any(wanted and value not in wanted for value, wanted in picks):
            continue
        if parts.files(name) and not named:
            raise UserError(f"a study never runs a file by itself: list its --objectives, with {was['objective']}")
        final = config.with_name(f"day{was['days']}.pt")
        if not final.exists():
            raise UserError(f"{config.parent} has no {final.name} to continue from: finish that study first")
        is_found = True
        yield ["--continue-from", str(final), "--objective", named.get(name, name), *for_objective(name, shared)], ""
    if not is_found:
        raise UserError(f"--continue-from {earlier} has no such runs: it takes the --out of an earlier study")


def twin_of(run: train.Settings) -> str | None:
    """The folder in which the study has this run already, under another name for its corpus."""
    meta = Path(run.data, "meta.json")
    if Path(run.out).exists() or run.continue_from or not meta.exists():
        return None
    ours = traits(asdict(run), files.read_json(meta)["fingerprint"])
    for path in sorted(Path(run.out).parent.glob("*/config.json")):
        stored = StoredRun(path.parent, read_config(path.parent))
        is_same_arm = stored.traits == ours and stored.title == title(run.objective) and not stored.lineage
        if is_same_arm and stored.settings["seed"] == run.seed:
            return str(path.parent)
    return None


def final_file(run: train.Settings) -> Path:
    """What shows that the run has ended: its last day's weights, or their scores if the weights have been deleted."""
    weights = Path(run.out, f"day{run.days}.pt")
    has_no_weights = not weights.exists() and not Path(run.out, "last.pt").exists()
    return results_folder(weights) if has_no_weights and holds_results(results_folder(weights)) else weights


def folder_ending(flags: Sequence[str]) -> str:
    """The flags' words, kept short. The digest tells apart what reads alike, such as 1e-3 and 1e+3."""
    words = re.findall(r"[\w.]+", " ".join(flags), re.ASCII)
    return f"-{'-'.join(words)[:60]}-{files.digest(list(flags))[:6]}" if flags else ""


def models_to_score(settings: Settings, runs: Sequence[PlannedRun]) -> list[Model]:
    """Each run's last day or all its days; the models that the runs started from; each baseline."""
    models = []
    untrained: dict[tuple[str, str, int], Model] = {}
    inits = [first_config({"settings": asdict(run)})["settings"].get("init") for _, run, _ in runs]
    defaults = {init: fine_tuning_defaults(checkpoint.load(init)) for init in set(filter(None, inits))}
    for (job, run, _), init in zip(runs, inits, strict=True):
        arm = replace(run, seed=0, out="", continue_from=None)
        for day in range(1 if settings.every_day else run.days, run.days + 1):
            path = Path(run.out, f"day{day}.pt")
            if job.is_complete and not path.exists():
                note(f"{path} is gone, so it keeps the scores that it has and gets no others")
            else:
                models.append(Model(str(path), results_folder(path), defaults=defaults.get(init, ()), arm=arm))
        if not init and (not job.is_complete or path.exists()):
            fresh = Model(str(path), results_folder(path, from_scratch=True), (run.size, run.arch))
            untrained.setdefault((run.size, run.arch, run.seed), fresh)
    models += untrained.values()
    for name in dict.fromkeys([*settings.baseline, *filter(None, inits)]):
        models.append(Model(name, Path(settings.out, "baselines", name.strip("./").replace("/", "--"))))
    return models


def fine_tuning_defaults(source: checkpoint.Checkpoint) -> tuple[str, ...]:
    """Those of the model that a run started from. The run's recipe may have others, which would pass for a gain."""
    return "--dropout", str(source.defaults.dropout), "--pooling", source.defaults.pooling


def task_groups(settings: Settings) -> list[TaskGroup]:
    shared = list(settings.finetune_args)
    owned = ["--task", "--ckpt", "--out", "--from-scratch", *(["--lr"] if settings.finetune_lrs else [])]
    refuse_owned("--finetune-args", shared, owned)
    if settings.task_data:
        shared += ["--data", settings.task_data]
    if settings.seeds:
        shared += ["--seeds", *map(str, settings.seeds)]

    groups = {task: TaskGroup((task,), shared) for task in finetune.task_names(settings.tasks)}
    if len({name for name, *_ in settings.task_args}) < len(settings.task_args):
        raise UserError("--task-args names a task twice: give each its own name")
    for name, *own in settings.task_args:
        refuse_owned("--task-args", own, owned)
        if name in finetune.TASK_CHOICES:
            groups |= {task: TaskGroup((task,), shared + own) for task in finetune.task_names([name])}
        else:
            groups[name] = TaskGroup(("custom",), shared + own, OWN_TASK + name)
    for group in groups.values():
        if parsed(group.flags).folds and settings.finetune_lrs:
            raise UserError("--folds reports on every row, which leaves --finetune-lrs none to choose on")
    if settings.tasks and settings.jobs == 1 and not settings.task_args and not settings.finetune_lrs:
        return [TaskGroup(settings.tasks, shared)]  # one process serves them all
    return list(groups.values())


def parsed(shared: Sequence[str]) -> finetune.Settings:
    return finetune.Settings(**cli.parse(finetune.Settings, None, ["--task", "glue", "--ckpt", "any", *shared]))


def fine_tunings(settings: Settings, models: Sequence[Model]) -> Iterator[tuple[Model, TaskGroup]]:
    """Each with all its flags. Fresh weights come from the fine-tuning seeds, so they are needed only once."""
    distinct: dict[Any, Model] = {}
    for model in models:
        distinct.setdefault(model.fresh_as or model, model)
    for model, group in itertools.product(distinct.values(), task_groups(settings)):
        model = model._replace(out=model.out / group.folder)
        flags = ["--task", *group.tasks, *model.defaults, *group.flags, *model.flags]
        if not model.arm and 0 < len(settings.seeds) < len(settings.pretrain_seeds):  # as many replicates as the rest
            flags += ["--seeds", *map(str, settings.pretrain_seeds)]
        yield model, group._replace(flags=flags)


def check(settings: Settings, pretrainings: Sequence[PlannedRun]) -> None:
    """Set every job up as its command would, so that a mistake shows now and not after days."""
    runtime = Runtime("cpu")
    runtime.ranks = settings.ranks
    with tempfile.TemporaryDirectory() as scratch:
        for planned in pretrainings:
            name = planned.settings.data
            corpus = data.sample(Path(scratch)) if name == "sample" else data.Corpus(name)
            choose_device(planned.settings.device, 0, settings.ranks)
            run = train.set_up(planned.settings, corpus, planned.start)
            folder = train.folder_of(run, runtime)
            if planned.job.is_complete:  # if its code has been edited since, the report says so
                stored_code = upgrade.code(read_config(folder.path).get("code"), folder.own_files)
                folder.about = replace(run.about, code=stored_code)
            folder.read_last()
    for group in task_groups(settings):
        given = cli.parse(finetune.Settings, None, ["--task", *group.tasks, *group.flags, "--ckpt", run.settings.out])
        choose_device(finetune.Settings(**given).device)
        finetune.read_jobs(given, run.about)
    for name in settings.baseline:
        checkpoint.load(name)
