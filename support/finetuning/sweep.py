"""One finetune.py command: every task and seed that is not finished yet, and then the table of scores."""

from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

from support.cli import UserError, note
from support.files import lock, make_folder, read_json
from support.finetuning import results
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
                    results.write_seed(folder, job, seed, run_seed(job, seed, runtime), runtime)
            merged = results.merge(out, glue)
    print(f"\n{results.table(merged, [task.name for task in tasks], glue)}\n")
    print("Dev scores" if asked.eval_only else "Each seed counts with its best dev score", f"({out / 'results.json'})")
