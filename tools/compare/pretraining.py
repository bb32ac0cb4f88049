"""From a study's flags to its data.py and train.py commands. A run that the study has already is found and kept."""

import functools
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import NamedTuple

import data
import train
from extras import checkpoints
from extras.finetuning import lr_search
from extras.finetuning.lr_search import SEARCH, Trial
from extras.objectives import parts
from extras.pretraining import command
from extras.pretraining.continuing import Start
from extras.pretraining.settings import Settings as RunSettings
from extras.pretraining.steps import Setup
from extras.readers.own_text import is_prepared_as
from support import checkpoint, cli, files, run_folder
from support.cli import Flags, UserError
from support.results import results_folder
from support.run_folder import only, read_config, read_log, title
from support.runtime import Runtime, choose_device
from tools.compare.commands import Command
from tools.compare.rows import holds_results
from tools.compare.runs import SPEED
from tools.compare.settings import Settings, refuse_owned

NO_LIMIT = 1e9  # seconds


class Wanted(NamedTuple):
    """An arm at one budget, without its seed."""

    flags: list[str]
    ending: str = ""  # what its own flags add to the name of its folder


class Planned(NamedTuple):
    job: Command
    settings: RunSettings
    metadata: checkpoint.Checkpoint | None  # its checkpoints but for their weights. None until its corpus is prepared


def preparation(settings: Settings) -> list[Command]:
    """The job that makes the corpus, if that is missing. One that is there must be of the text that --prepare names."""
    if not settings.prepare:
        return []
    if settings.data == "sample":
        raise UserError("--prepare needs a folder for the corpus: give --data another name than sample")
    refuse_owned("--prepare", settings.prepare, ["--out", "--overwrite"])
    wanted = data.Settings(**cli.parse(data.Settings, None, settings.prepare))
    meta = Path(settings.data, "meta.json")
    if meta.exists() and not is_prepared_as(wanted, meta.parent):
        advice = "give --data another folder, or leave --prepare out to use the corpus as it is"
        raise UserError(f"{settings.data} was prepared from other text or flags than --prepare names: {advice}")
    return [] if meta.exists() else [Command(data.__file__, [*settings.prepare, "--out", settings.data], final=meta)]


class Planner:
    def __init__(self, settings: Settings, scratch: Path) -> None:
        self.settings = settings
        self.scratch = scratch  # for the built-in sample
        self.load = functools.cache(checkpoints.load)
        self.arms = list(arms_of(settings))
        self.seeds = [["--seed", str(seed)] for seed in settings.pretrain_seeds]
        if settings.continue_from:  # each run has its seed
            self.seeds = [[]]

    def trials(self) -> list[Planned]:
        """Those of --tune. Call it before `runs`, and let them finish."""
        self.searches = [self.trials_of(arm) for arm in self.arms]
        return [trial for search in self.searches for trial in search.values()]

    def runs(self) -> list[Planned]:
        planned: dict[str, Planned] = {}
        for arm, trials in zip(self.arms, self.searches, strict=True):
            for run in self.runs_of(arm, {lr: outcome_of(trial) for lr, trial in trials.items()}):
                objective = run.settings.objective
                if planned.setdefault(run.settings.out, run).settings.objective != objective:
                    raise UserError(f"two objectives are called {title(objective)}: rename one of the files")
        return sorted(planned.values(), key=lambda run: run.settings.seed)  # so a slow spell falls on all arms alike

    def runs_of(self, arm: Wanted, trials: dict[float, Trial]) -> Iterator[Planned]:
        """One for each seed. With --tune, they have the learning rate that gave the lowest held-out loss."""
        if not trials:
            yield from (self.plan(arm, seed) for seed in self.seeds)
            return
        best = lr_search.best_lr({lr: -trial.score for lr, trial in trials.items()}, arm.flags[1])
        for lr, seed in itertools.product(trials, self.seeds):
            run = self.plan(with_lr(arm, lr), seed)
            if lr == best or Path(run.settings.out, SEARCH).exists():  # as the choice of a narrower search
                lr_search.write_search(Path(run.settings.out), trials, best)
            if lr == best:
                yield run

    def trials_of(self, arm: Wanted) -> dict[float, Planned]:
        """A whole run for each of --lrs, on a share of the arm's budget. An arm that names its own --lr has none."""
        if not (share := self.settings.tune):
            return {}
        full = self.plan(arm, self.seeds[0]).settings  # first, so that a mistake in any arm shows before the trials
        if "lr" in cli.parse(RunSettings, None, arm.flags):
            return {}
        budget = ["--days", "1", "--day-length", f"{share * full.days * (full.day_length or NO_LIMIT)}s"]
        if full.steps:
            budget += ["--steps", str(math.ceil(share * full.steps))]
        if full.epochs:
            budget += ["--epochs", str(share * full.epochs)]
        trials = {}
        for lr in self.settings.lrs:
            run = self.plan(with_lr(arm._replace(flags=arm.flags + budget), lr), self.seeds[0], "search/runs")
            trials[lr] = run._replace(job=run.job._replace(trial=Path(run.settings.out)))
        return trials

    def plan(self, arm: Wanted, seed: list[str], within: str = "runs") -> Planned:
        argv = [*arm.flags, *seed]
        flags = cli.parse(RunSettings, None, argv)
        start = Start.of(flags, self.load)
        settings = command.with_defaults(flags, start)
        usual = Path(self.settings.out, within, Path(settings.out).name + arm.ending)
        run = self.set_up(settings, start)
        folder = folder_for(run, flags, usual) if run else usual
        settings = replace(settings, out=str(folder))
        job = Command(train.__file__, [*argv, "--out", settings.out], self.settings.ranks, final_file(settings))
        return Planned(job, settings, run.folder.metadata if run else None)

    def set_up(self, settings: RunSettings, start: Start | None) -> Setup | None:
        """As train.py will. The jobs of a dry run may be meant for other machines, and for a corpus that is to come."""
        is_to_come = self.settings.prepare or (self.settings.dry_run and settings.data == RunSettings.data)
        if is_to_come and not Path(settings.data, "meta.json").exists():
            return None
        if not self.settings.dry_run:
            choose_device(settings.device, 0, self.settings.ranks)
        corpus = data.sample(self.scratch) if settings.data == "sample" else data.Corpus(settings.data)
        runtime = Runtime("cpu")
        runtime.ranks = self.settings.ranks
        return command.set_up(settings, corpus, runtime, start)


def with_lr(arm: Wanted, lr: float) -> Wanted:
    return Wanted([*arm.flags, "--lr", str(lr)], f"{arm.ending}-lr{lr:g}")


def outcome_of(trial: Planned) -> Trial:
    log = read_log(Path(trial.settings.out))
    return Trial(math.inf if trial.job.has_diverged else log[-1]["val_loss"], log[-1]["step"] if log else 0)


# The arms.


def arms_of(settings: Settings) -> Iterator[Wanted]:
    owned = ["--objective", "--size", "--seed", "--data", "--out", "--continue-from"]
    refuse_owned("--also", [word for words in settings.also for word in words], owned)
    refuse_owned("--train-args", settings.train_args, [*owned, "--lr"] if settings.lrs else owned)
    shared = [*settings.train_args, *(["--allow-edits"] if settings.allow_edits else [])]
    for name in ("data", "days", "epochs"):
        if value := getattr(settings, name):
            shared += [cli.flag(name), str(value)]
    by_steps = [["--steps", str(steps)] for steps in sorted(set(settings.steps))] or [[]]
    by_time = [["--day-length", f"{seconds}s"] for seconds in sorted(set(settings.day_length))] or [[]]
    budgets = [steps + time for steps, time in itertools.product(by_steps, by_time)]
    for budget in budgets:
        for arm in (continued_arms if settings.continue_from else fresh_arms)(settings, shared + budget):
            yield arm._replace(ending=arm.ending + (folder_ending(budget) if len(budgets) > 1 else ""))


def fresh_arms(settings: Settings, shared: list[str]) -> Iterator[Wanted]:
    sizes = [["--size", size] for size in settings.sizes] or [[]]
    for size in sizes:
        for objective in settings.objectives:
            arm = Wanted(["--objective", objective, *size, *for_objective(objective, shared)])
            yield from [with_lr(arm, lr) for lr in settings.lrs] if settings.lrs and not settings.tune else [arm]
        for objective, *own in settings.also:
            yield Wanted(["--objective", objective, *size, *for_objective(objective, shared), *own], folder_ending(own))


def continued_arms(settings: Settings, shared: list[str]) -> Iterator[Wanted]:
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
        yield Wanted(
            ["--objective", named.get(name, name), "--continue-from", str(final), *for_objective(name, shared)]
        )
    if not is_found:
        raise UserError(f"--continue-from {earlier} has no such runs: it takes the --out of an earlier study")


def for_objective(objective: str, words: Sequence[str]) -> list[str]:
    """Without the flags that belong to other objectives, such as --teacher."""
    kept = []
    is_wanted = True
    for word in words:
        if word.startswith("--"):
            name = word[2:].partition("=")[0]
            is_wanted = cli.owners(RunSettings).get(name, objective) == objective
            if name == "loss-weights":
                is_wanted = len(parts.split(objective)) > 1
            elif name in ("rate", "final-rate"):
                is_wanted = objective != "repeated"
        if is_wanted:
            kept.append(word)
    return kept


# A run's folder.


def folder_ending(flags: Sequence[str]) -> str:
    """The flags' words, kept short. The digest tells apart what reads alike, such as 1e-3 and 1e+3."""
    words = re.findall(r"[\w.]+", " ".join(flags), re.ASCII)
    return f"-{'-'.join(words)[:60]}-{files.digest(list(flags))[:6]}" if flags else ""


def folder_for(run: Setup, flags: Flags, usual: Path) -> Path:
    """The study may hold the run under another name, as when a budget is added. That must have the same speed too."""
    speed = only(asdict(run.settings), SPEED)
    configs = {folder: read_config(folder) for folder in sorted(usual.parent.glob("*"))}
    others = [folder for folder, config in configs.items() if config and only(config["settings"], SPEED) == speed]
    settings = replace(run.settings, out=str(usual))
    return run_folder.folder_for(settings, flags, run.folder.inputs, run.folder.own_files, others)


def accept_edits(run: Planned) -> None:
    """A finished run gets no train.py command, which would record them."""
    if run.metadata and run.job.is_complete:
        folder = Path(run.settings.out)
        steps = max((line["step"] for line in read_log(folder)), default=0)
        run_folder.accept_edits(folder, run.metadata.code, parts.files(run.settings.objective), steps)


def final_file(run: RunSettings) -> Path:
    """What shows that the run has ended: its last day's weights, or their scores if the weights have been deleted."""
    weights = Path(run.out, f"day{run.days}.pt")
    has_no_weights = not weights.exists() and not Path(run.out, "last.pt").exists()
    return results_folder(weights) if has_no_weights and holds_results(results_folder(weights)) else weights
