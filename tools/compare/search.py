"""Choosing learning rates inside a study: for each arm once, with its first seed, and never on a reported dev set.

Trials are ordinary commands, so a search resumes like all else. Its record is kept beside the work that it decided.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import finetune
from extras.rate_search import best_rate
from support import files, results, run_folder
from tools.compare import plan
from tools.compare.commands import Command
from tools.compare.plan import Model, PlannedRun, Settings
from tools.compare.study import SEARCH

NO_LIMIT = 1e9  # seconds


def record(folder: Path, scores: dict[float, float], chosen: float, steps: int) -> None:
    tried = [[rate, score if math.isfinite(score) else None] for rate, score in scores.items()]
    files.make_folder(folder)
    files.write_json(folder / SEARCH, {"format": 1, "tried": tried, "chosen": chosen, "steps": steps})


# Pretraining: --lrs with --tune.


def arms_of(settings: Settings) -> list[Settings]:
    """The study, as a study of one arm for each of its arms."""
    alone = [replace(settings, objectives=(objective,), also=(), lrs=()) for objective in settings.objectives]
    alone += [replace(settings, objectives=(), also=(words,), lrs=()) for words in settings.also]
    return [replace(arm, sizes=(size,)) for size in settings.sizes for arm in alone] or alone


def trials_of(arm: Settings, rates: Sequence[float]) -> dict[float, PlannedRun]:
    """A whole run for each rate, on a share of each of the arm's limits. An arm that names its own --lr has none."""
    words = arm.also[0] if arm.also else list(arm.objectives)
    if not arm.tune or any(word.partition("=")[0] == "--lr" for word in words):
        return {}
    first = replace(arm, pretrain_seeds=arm.pretrain_seeds[:1])
    full = plan.plan_pretraining(first)[0].settings
    budget = ["--days", "1", "--day-length", f"{arm.tune * full.days * (full.day_length or NO_LIMIT)}s"]
    if full.steps:
        budget += ["--steps", str(math.ceil(arm.tune * full.steps))]
    if full.epochs:
        budget += ["--epochs", str(arm.tune * full.epochs)]
    trials = {}
    for rate in rates:
        also = [*words, "--lr", str(rate), *budget]
        (trial,) = plan.plan_pretraining(replace(first, objectives=(), also=(also,), out=f"{arm.out}/search"))
        trials[rate] = trial._replace(job=trial.job._replace(trial=Path(trial.settings.out)))
    return trials


def pretraining_trials(settings: Settings) -> list[PlannedRun]:
    return [trial for arm in arms_of(settings) for trial in trials_of(arm, settings.lrs).values()]


def tuned_runs(settings: Settings) -> list[PlannedRun]:
    """Once the trials are complete: each arm's runs, at the rate that gave it the lowest held-out loss."""
    runs = []
    for arm in arms_of(settings):
        if not (trials := trials_of(arm, settings.lrs)):
            runs += plan.plan_pretraining(arm)
            continue
        logs = {rate: run_folder.read_log(Path(trial.settings.out)) for rate, trial in trials.items()}
        losses = {rate: math.inf if trials[rate].job.has_diverged else logs[rate][-1]["val_loss"] for rate in trials}
        best = best_rate({rate: -loss for rate, loss in losses.items()}, [*trials.values()][0].settings.objective)
        steps = sum(log[-1]["step"] for log in logs.values() if log)
        for rate in trials:
            also = tuple([*words, "--lr", str(rate)] for words in arm.also)
            for run in plan.plan_pretraining(replace(arm, lrs=(rate,), also=also)):
                if rate == best:
                    runs.append(run)
                if rate == best or Path(run.settings.out, SEARCH).exists():  # as a narrower search's choice
                    record(Path(run.settings.out), losses, best, steps)
    return runs


# Fine-tuning: --finetune-lrs.


def arm_of(model: Model, group: plan.TaskGroup) -> tuple[Any, ...]:
    return model.arm or model.fresh_as or model.ckpt, group.tasks, group.folder


def searched(settings: Settings, models: Sequence[Model]) -> dict[Any, tuple[Model, plan.TaskGroup]]:
    """For each arm and task, the fine-tuning that stands for it: that of the first seed's last day."""
    found: dict[Any, tuple[Model, plan.TaskGroup]] = {}
    for model, group in plan.fine_tunings(settings, models) if settings.finetune_lrs else ():
        first, _ = found.get(arm_of(model, group), (model, group))
        if Path(first.ckpt).parent == Path(model.ckpt).parent:
            found[arm_of(model, group)] = (model, group)
    return found


def trial_of(model: Model, group: plan.TaskGroup, rate: float) -> Command:
    seed = plan.parsed(group.flags).seeds[0]
    out = model.out / "search" / f"{group.tasks[0]}-lr{rate:g}-seed{seed}"
    flags = [*group.flags, "--dev-from-train", "--seeds", str(seed), "--lr", str(rate), "--out", str(out)]
    return Command(finetune.__file__, flags, trial=out)


def fine_tuning_trials(settings: Settings, models: Sequence[Model]) -> list[Command]:
    return [trial_of(*tuning, rate) for tuning in searched(settings, models).values() for rate in settings.finetune_lrs]


def tuned_fine_tunings(settings: Settings, models: Sequence[Model]) -> list[Command]:
    """Once the trials are complete, if there are any: each at the rate that scored best on its slice of train."""
    chosen = {}
    for arm, (model, group) in searched(settings, models).items():
        (task,) = group.tasks
        scores = dict.fromkeys(settings.finetune_lrs, -math.inf)
        steps = 0
        for rate in scores:
            trial = trial_of(model, group, rate)
            if trial.trial and not trial.has_diverged:
                (run,) = files.read_json(trial.trial / "results.json", results.FORMAT)["tasks"][task]["runs"]
                scores[rate] = run["best"]
                steps += run["history"][-1][0]
        best = best_rate(scores, f"fine-tuning {model.ckpt} on {group.folder or task}")
        record(model.out / task, scores, best, steps)
        chosen[arm] = ["--lr", str(best)]
    tunings = plan.fine_tunings(settings, models)
    return [Command(finetune.__file__, group.flags + chosen.get(arm_of(model, group), [])) for model, group in tunings]
