"""Pretrain several objectives for one budget, score each, and report which wins: python -m tools.compare

Every job is a real data.py, train.py or finetune.py command, and the same command continues an interrupted study.
An arm is one configuration, with a run for each seed. The report covers all runs under --out, so several
commands can add to one study.
"""

import shlex
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from support import files
from support.cli import UserError
from support.runtime import Runtime
from tools import probe
from tools.compare import report, scoring
from tools.compare.commands import Command, execute
from tools.compare.pretraining import Planner, accept_edits, preparation
from tools.compare.rows import holds_results
from tools.compare.settings import Settings, read_flags

__all__ = ["main"]


def run_stage(stage: str, jobs: Sequence[Command], settings: Settings, slots: int = 1) -> None:
    if not settings.dry_run:
        return execute(stage, jobs, slots)
    if waiting := [job for job in jobs if not job.is_complete]:
        print(f"# {stage}: {len(waiting)} job(s), which can run side by side")
        print(*(shlex.join(job.words()) for job in waiting), sep="\n")


def pretrain(stage: str, jobs: Sequence[Command], settings: Settings) -> None:
    if settings.turns is None or settings.dry_run:
        return run_stage(stage, jobs, settings, settings.pretrain_jobs)
    while unfinished := [job for job in jobs if not job.is_complete]:
        turn = ["--exit-after", f"{settings.turns}s"]
        leaving = [job._replace(flags=job.flags + turn, final=None) for job in unfinished]
        execute(f"{stage} turn", leaving, settings.pretrain_jobs)


def probe_all(models: Sequence[scoring.Candidate], bank: probe.Treebank, settings: Settings) -> None:
    """In this process, since each takes about as long as starting another would."""
    if settings.dry_run:
        jobs = [Command("-m", ["tools.probe", "--data", str(settings.probe), *model.flags]) for model in models]
        return run_stage("probing", jobs, settings)
    print(f"\n# probing {len(models)} model(s)")
    print(*probe.PROBES.values(), sep="  ")
    device = Runtime(scoring.device_of(settings)).device
    for model in models:
        hits = probe.keep(model.out, model.ckpt, bank, bool(model.fresh_as), device)
        probe.show(
            f"no pretraining, in the shape of {model.ckpt}" if model.fresh_as else model.ckpt,
            probe.accuracies(hits, bank),
        )


def conduct(settings: Settings, planner: Planner) -> None:
    """Each job is first set up as its command would be, so that a mistake shows now and not after days."""
    bank = probe.read_treebank(Path(settings.probe), probe.Settings.max_train) if settings.probe else None
    if preparing := preparation(settings):
        scoring.check(settings, (planner.trials() or planner.runs())[0])  # as far as that goes without a corpus
        run_stage("preparing", preparing, settings)
    trials = planner.trials()
    runs = trials or planner.runs()
    scoring.check(settings, runs[0])
    if trials:
        pretrain("pretraining trial", [trial.job for trial in trials], settings)
        if not all(trial.job.is_complete for trial in trials):
            return print("# then repeat this command, for the jobs at the learning rates that those trials choose")
        runs = planner.runs()
    models = scoring.models_of(settings, runs)
    if not settings.dry_run:
        files.make_folder(Path(settings.out))
        for run in [*trials, *runs] if settings.allow_edits else []:
            accept_edits(run)
    pretrain("pretraining", [run.job for run in runs], settings)
    if bank:
        probe_all(models, bank, settings)
    run_stage("fine-tuning", scoring.fine_tunings(settings, models, runs), settings, settings.jobs)


def main(argv: Sequence[str] | None = None) -> None:
    words = list(sys.argv[1:] if argv is None else argv)
    settings = read_flags(words, __doc__)
    out = Path(settings.out)
    more = [Path(folder) for folder in settings.runs]
    for folder in more:
        if not (folder / "config.json").exists() and not holds_results(folder):
            raise UserError(f"--runs {folder} holds neither a run's config.json nor results")
    for name, mark in report.MARKS.items():
        files.check_ours(out / name, mark, "--out")
    if not settings.report_only:
        with tempfile.TemporaryDirectory() as scratch:
            conduct(settings, Planner(settings, Path(scratch)))
        if settings.dry_run:
            closing = ["--report-only" if word == "--dry-run" else word for word in words]
            return run_stage("the report", [Command("-m", ["tools.compare", *closing])], settings)
    folders = [*sorted(out.glob("runs/*")), *sorted(out.glob("baselines/*")), *more]
    print(report.write(out, folders, [*settings.objectives, *(objective for objective, *_ in settings.also)]))
