"""From a command line to its jobs, with the defaults that follow the model and the data; and then to their results."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import finetune
from extras import checkpoints
from extras.finetuning import lr_search, predicting, resampling, seeds
from extras.finetuning.jobs import Job
from extras.finetuning.kinds import AnyRange
from extras.finetuning.settings import Settings
from extras.objectives import note_what_is_fine_tuned
from extras.readers import benchmarks, own_task
from extras.readers.splits import leave_out_unlabelled
from finetune import MIN_LENGTH, TASKS, Spans, Task
from support import cli, scoreboard
from support.checkpoint import Checkpoint
from support.cli import Flags, UserError
from support.runtime import Runtime

# For a model or a task that the paper does not have:
USUAL_STEPS = 2000  # at which the learning rate is the one that the checkpoint stores
LR_FACTORS = (0.5, 4.0)  # the least and the most by which the number of steps changes that rate
PATIENCE_SHARE = 0.25  # of all steps. Small dev sets are noisy, and a high rate has long dips
BATCH_TOKENS = 32 * 512  # about the most in a batch


def read_jobs(flags: Flags, ckpt: Checkpoint) -> list[Job]:
    """A job for each task. All are read before any is trained, so that a mistake shows first."""
    names = finetune.task_names(flags["task"])
    cli.refuse_stray(Settings, flags, "--task", names)
    jobs = []
    for name in names:
        settings = with_defaults(flags, name, ckpt)
        if name == "custom":
            job = own_task.read_job(settings, flags, ckpt)
        else:
            job = read_job(TASKS[name], settings, flags, ckpt, is_only=len(names) == 1)
        capped = finetune.capped(job.examples, settings)
        job.left_out["beyond --max-train"] = len(job.examples.get("train", [])) - len(capped.get("train", []))
        jobs.append(replace(job, examples=capped))
    return resampling.resampled(jobs) if flags.keys() & {"folds", "dev_from_train"} else jobs


def read_job(task: Task, settings: Settings, flags: Flags, ckpt: Checkpoint, is_only: bool) -> Job:
    found = benchmarks.find_splits(task.name, settings.data, is_only)
    paths = benchmarks.wanted_splits(task.name, settings.data, found, settings.eval_only, settings.predict)
    files = benchmarks.SquadFiles() if task.name == "squad" else benchmarks.GlueFiles(task)
    examples = files.read(paths, settings.encoding)
    left_out = {"with no label": leave_out_unlabelled(examples, paths)}
    kind = finetune.kind_of(task, examples, ckpt)
    trained_on = []
    if task.name == "squad" and settings.eval_only:
        kind = Spans(ckpt.head.max_answer) if ckpt.head.max_answer else kind
        if "train" in found:
            trained_on = benchmarks.read_questions(found["train"], settings.encoding, for_training=False)
    job = Job(task, kind, settings, flags, ckpt, examples, {}, paths, files, left_out, trained_on=trained_on)
    if task.name == "stsb" and not (job.is_papers or settings.eval_only):
        return replace(job, kind=AnyRange.fitting(examples["train"]), variant={"standardised scores": True})
    return job


def with_defaults(flags: Flags, task: str, ckpt: Checkpoint) -> Settings:
    """The command line's flags, over what the checkpoint stores, over the paper's defaults."""
    is_eval_only = "eval_only" in flags
    stored: Flags = {"pooling": ckpt.defaults.pooling}
    if "from_scratch" not in flags:
        stored["dropout"] = ckpt.defaults.dropout
    if is_eval_only and ckpt.head.max_length:
        stored["max_length"] = ckpt.head.max_length
    elif task == "custom" or (is_eval_only and task != "squad"):
        stored["max_length"] = max(MIN_LENGTH, ckpt.defaults.length)
    if task == "custom" and flags.keys() & {"eval_only", "folds"}:  # every row is predicted, so none may be capped
        ckpt = replace(ckpt, rehearsal=False)
    settings = Settings(**finetune.with_defaults(stored | flags, task, ckpt))
    settings = replace(settings, lr=min(flags.get("lr", [settings.lr])), seeds=(1,) if is_eval_only else settings.seeds)
    scoreboard.note_defaults(task, vars(settings), flags, ckpt)
    return settings


def with_fitted_defaults(job: Job) -> Job:
    """Beyond the paper's models and tasks, three defaults follow the training sequences.

    A short run needs a higher learning rate to get anywhere: it goes with one over the root of the number of steps.
    """
    if job.settings.eval_only or job.is_papers:
        return job
    settings = job.settings
    train = job.features["train"]
    if "batch_size" not in job.flags:
        fitting = BATCH_TOKENS / statistics.fmean(len(feature.ids) for feature in train)
        settings = replace(settings, batch_size=max(1, min(settings.batch_size, int(fitting))))

    steps, eval_every = finetune.step_counts(replace(job, settings=settings))
    least, most = LR_FACTORS
    factor = min(most, max(least, math.sqrt(USUAL_STEPS / steps)))
    fitted: Flags = {
        "lr": float(f"{factor * job.ckpt.defaults.lr:.2g}"),
        "patience": max(settings.patience, math.ceil(PATIENCE_SHARE * steps / eval_every)),
    }
    return replace(job, settings=replace(settings, **{name: fitted[name] for name in fitted.keys() - job.flags}))


def show_examples(job: Job) -> None:
    further = {}
    for split, examples in job.examples.items():
        further[split] = {f"left out {reason}": count for reason, count in job.left_out.items() if split == "train"}
        further[split]["with no label"] = sum(example.label is None for example in examples)
        further[split]["with a text that is in training"] = len(job.seen.get(split, ()))
    scoreboard.show_examples(job.task.name, job.examples, job.features, job.ckpt, job.settings.max_length, further)


def run_job(job: Job, out: Path, runtime: Runtime) -> Path:
    settings = job.settings
    job = with_fitted_defaults(finetune.with_features(job))
    show_examples(job)
    if len(job.lrs) > 1 and not settings.eval_only:
        job = lr_search.with_best_lr(job, out, runtime)
    job_folder = seeds.run_job(job, out, runtime)
    is_own = job.task.name == "custom" or (job.task.name == "squad" and "test" in job.examples)
    if settings.predictions or (is_own and not settings.dev_from_train):
        predicting.finish(job, job_folder)
    return job_folder


def main(argv: Sequence[str]) -> None:
    flags = cli.parse(Settings, finetune.__doc__, argv)
    if flags.keys() >= {"eval_only", "from_scratch"}:
        raise UserError("--eval-only scores trained weights, so it cannot go with --from-scratch")
    finetune.runtime_of(flags)  # a device that cannot be used shows before any download
    ckpt = checkpoints.load(flags["ckpt"])
    if ckpt.pretraining:
        note_what_is_fine_tuned(ckpt.settings["objective"])
    jobs = read_jobs(flags, ckpt)
    predicting.check(jobs)
    finetune.run_jobs(jobs, run_job)
