"""One finetune.py command: every task and seed that is not finished yet, and then the table of scores."""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

from support.cli import UserError, note
from support.files import lock, make_folder, read_json
from support.finetuning import predictions, results
from support.finetuning.jobs import read_jobs, with_rows
from support.finetuning.tasks import Job, Outcome, Task
from support.runtime import Runtime
from support.weights import exporting, pretrained

LEFT_BEHIND = {  # of the objectives that train a second network
    "bart": "only its encoder is fine-tuned, not its decoder",
    "electra": "only its discriminator is fine-tuned, not its generator",
}


def sweep(
    tasks: Sequence[Task],
    asked: Any,
    given: Collection[str],
    glue: Collection[str],
    run_seed: Callable[[Job, int, Runtime], Outcome],
) -> None:
    """`asked` is a finetune.Settings, of which the user set the fields `given`. `glue` names GLUE's tasks."""
    if asked.eval_only and asked.from_scratch:
        raise UserError("--eval-only scores trained weights, so it cannot go with --from-scratch")
    runtime = Runtime(asked.device, asked.precision)
    if runtime.ranks > 1:
        raise UserError("fine-tuning uses one device: run it with python, one process for each task or seed")
    source = pretrained.load(asked.ckpt)
    runtime.tune(source.config)
    if source.head.kind in LEFT_BEHIND:
        note(f"{source.head.kind}: {LEFT_BEHIND[source.head.kind]}")
    jobs = read_jobs(tasks, asked, given, source, glue)  # all of them, so that a mistake shows before any training
    if asked.predictions:
        predictions.check_path(Path(asked.predictions), jobs)
    if asked.save_best:
        reasons = {exporting.why_not(source, job.task.kind.head, job.settings.pooling) for job in jobs}
        for reason in sorted(filter(None, reasons)):
            note(f"best.pt will work here, but cannot be exported whole, as {reason}")
    out = Path(asked.out or results.default_folder(asked.ckpt, source.path, asked.from_scratch))

    for job in map(with_rows, jobs):
        job_folder = results.open_job(out, job, runtime.precision)
        for seed in dict.fromkeys(job.settings.seeds):
            folder = job_folder / f"seed{seed}"
            make_folder(folder)
            with lock(folder / ".lock"):  # the same job elsewhere is waited for, not repeated
                if results.is_finished(folder, job):
                    print(f"{job.task.name}, seed {seed}: finished before")
                    if results.is_from_other_code(read_json(folder / "result.json")):
                        note(f"that score came from other code. To redo it, move {folder} away")
                else:
                    outcome = run_seed(dataclasses.replace(job, folder=folder), seed, runtime)
                    results.write_seed(folder, job, seed, outcome, runtime)
                    del outcome  # its network
            merged = results.merge(out, glue)
        if asked.predictions or job.task.kinds:
            write_predictions(job, job_folder)
    print(f"\n{results.table(merged, [task.name for task in tasks], glue)}\n")
    print("Dev scores" if asked.eval_only else "Each seed counts with its best dev score", f"({out / 'results.json'})")


def write_predictions(job: Job, job_folder: Path) -> None:
    """Those of the seed with the best dev score."""
    seed = max(job.settings.seeds, key=lambda one: read_json(job_folder / f"seed{one}/result.json")["best"] or 0)
    rows = list(job.task.files.joined(job_folder / f"seed{seed}", job, job.predicted_split))
    path = Path(job.settings.predictions or job_folder / "predictions.csv")
    predictions.write(path, rows)
    files = job.paths.get(job.predicted_split)
    whose = f", by seed {seed}" if len(job.settings.seeds) > 1 else ""
    print(f"Predictions for {files[0] if files else 'the held-out rows'}{whose}: {path}")
