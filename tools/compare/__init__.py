"""Pretrain several objectives for one budget, fine-tune each, and report which wins: python -m tools.compare

Every job is a real data.py, train.py or finetune.py command, and the same command continues an interrupted study.
The report covers all runs under --out, so several commands can add to one study.
"""

import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from support import cli
from support.cli import UserError
from support.files import make_folder
from tools.compare import plan, report
from tools.compare.jobs import Job, execute
from tools.compare.settings import PAPER, Settings

__all__ = ["main"]


def read_flags(words: list[str]) -> Settings:
    for at in reversed(range(len(words) - 1)):  # argparse would take a value such as "--compile" for a flag of ours
        if words[at] in ("--prepare", "--train-args", "--finetune-args"):
            words[at : at + 2] = ["=".join(words[at : at + 2])]
    given = cli.parse(Settings, __doc__, words)
    if given.get("paper"):
        given = PAPER | given
    return Settings(**given)


def pretrain(jobs: Sequence[Job], turn: float | None) -> None:
    """Never side by side: each run is to have the whole machine for its time."""
    if turn is None:
        return execute("pretraining", jobs)
    while unfinished := [job for job in jobs if not job.is_complete]:
        leaving = [job._replace(flags=[*job.flags, "--exit-after", f"{turn}s"], final=None) for job in unfinished]
        execute("pretraining turn", leaving)


def print_jobs(settings: Settings, preparing: Sequence[Job], pretraining: Sequence[Job], tuning: Sequence[Job]) -> None:
    for stage, jobs in {"0, the corpus": preparing, "1, pretraining": pretraining, "2, fine-tuning": tuning}.items():
        if jobs:
            print(f"# stage {stage}: {len(jobs)} job(s), which can run side by side")
        if jobs is pretraining and settings.turns:
            print(f"# to take turns on one machine, repeat them with --exit-after {settings.turns}s until all complete")
        for job in jobs:
            print(shlex.join(job.command()))
    closing = ["python", "-m", "tools.compare", "--report-only", "--out", settings.out]
    if settings.runs:
        closing += ["--runs", *settings.runs]
    print(f"# stage 3, the report\n{shlex.join(closing)}")


def main(argv: Sequence[str] | None = None) -> None:
    settings = read_flags(list(sys.argv[1:] if argv is None else argv))
    out = Path(settings.out)
    more = [Path(folder) for folder in settings.runs]
    for folder in more:
        if not (folder / "config.json").exists() and not (folder / "results.json").exists():
            raise UserError(f"--runs {folder} holds neither a run's config.json nor a results.json")
    if not settings.report_only:
        preparing = plan.plan_corpus(settings)
        runs = plan.plan_pretraining(settings)
        pretraining = [run.job(settings.ranks) for run in runs]
        tuning = plan.plan_fine_tuning(settings, runs)
        if settings.dry_run:
            return print_jobs(settings, preparing, pretraining, tuning.jobs)
        execute("preparing", preparing)
        plan.check(settings, runs, tuning)
        del runs  # they hold the weights of --init
        make_folder(out)
        pretrain(pretraining, settings.turns)
        execute("fine-tuning", tuning.jobs, settings.jobs)
    print(report.write(out, [*sorted(out.glob("runs/*")), *sorted(out.glob("baselines/*")), *more]))
