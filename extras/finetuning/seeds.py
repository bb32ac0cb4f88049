"""A job's seeds, each through finetune.py's loop: for any encoder, with stored weights, or fold by fold."""

import json
import math
import shutil
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

import finetune
from extras import checkpoints
from extras.finetuning import predicting, resampling
from extras.finetuning.jobs import Job, scores_of
from extras.finetuning.kinds import AnyRange, Labels, Tags
from finetune import History, SplitScores
from model import Network
from support import benchmarks, checkpoint, scoreboard, trivial
from support.files import Record, digest, make_folder, write_text
from support.results import ALL_ROWS
from support.runtime import Runtime, seed_of

LEARNT_SHARE = 0.1  # of the way from a trivial predictor's score to 100. Below that, early stopping waits


def run_job(job: Job, out: Path, runtime: Runtime) -> Path:
    record = record_of(job, runtime)
    scoreboard.show_settings(record)
    run = partial(cross_validate if job.settings.folds else run_seed, job, runtime=runtime)
    return finetune.run_seeds(job, record, run, out, runtime, ["best.pt"] if job.settings.save_best else [])


def record_of(job: Job, runtime: Runtime) -> Record:
    record = finetune.record_of(job, runtime, has_papers_stop=job.is_papers and not job.settings.eval_only)
    record["settings"] |= job.variant
    record["dev_rows"] = len(job.unseen("dev"))
    for split, seen in job.seen.items():
        record["seen_rows"][split] = len(seen)
        if seen:  # they are scored otherwise, so it is another job
            record["splits"][split] = digest(record["splits"][split], sorted(seen))
    if job.seen.get("dev"):
        record["data"] = digest(record["data"], record["splits"]["dev"])
    record["trivial"] = {split: trivial_on(job, split) for split in finetune.scored_splits(job) if job.labelled(split)}
    kind = "score" if isinstance(job.kind, AnyRange) else job.settings.kind
    return record | ({"kind": kind} if kind else {})


def trivial_on(job: Job, split: str) -> Record:
    """What a predictor with no model scores, on the examples that pick the best weights."""
    examples = [job.examples[split][number] for number in job.unseen(split) or job.labelled(split)]
    guesses = None
    if isinstance(job.kind, Tags) and job.settings.folds:
        guesses = resampling.guesses_by_fold(job, job.kind)
    elif isinstance(job.kind, Labels | Tags):
        guesses = job.kind.guesses(job.examples.get("train", []), examples)
    return trivial.best(examples, partial(finetune.scores_of, job, examples), job.task.metrics[0], guesses)


def build(job: Job) -> Network:
    """The checkpoint's encoder under a fresh head, or under its own head with --eval-only."""
    settings = job.settings
    encoder = checkpoints.encoder_of(job.ckpt, fresh=settings.from_scratch, dropout=settings.dropout)
    encoder.tokens.requires_grad_(not settings.freeze_embeddings)
    network = job.kind.network(encoder, job.task.classes, settings.pooling)
    if settings.eval_only:
        checkpoint.load_weights(network, predicting.fitted_weights(job))
    elif not settings.from_scratch:
        checkpoints.load_pretrained_head(network, job.ckpt.weights)  # such as BERT's pooler
    return network


def trained(job: Job, seed: int, folder: Path, runtime: Runtime) -> tuple[Network, History]:
    torch.manual_seed(seed_of(seed, "fine-tuning"))
    network = build(job).to(runtime.device)
    if job.settings.eval_only:
        return network, []

    def dev_score() -> float:
        """Over the new texts. If there are none, all rows have to pick the best weights."""
        scores = scores_of(job, "dev", finetune.predict(network, job, "dev", runtime)[0])
        metric = job.task.metrics[0]
        return scores[metric if metric in scores else metric + ALL_ROWS]

    return network, finetune.loop(network, job, seed, dev_score, folder, runtime, stops_above(job))


def stops_above(job: Job) -> float:
    """The score from which a model has begun to learn. Small models often start with a long flat stretch."""
    if job.is_papers:
        return -math.inf
    floor = trivial_on(job, "dev")
    return floor["score"] + max(floor["margin"], LEARNT_SHARE * (100 - floor["score"]))


def run_seed(job: Job, seed: int, folder: Path, runtime: Runtime) -> tuple[History, SplitScores]:
    network, history = trained(job, seed, folder, runtime)
    scores = {}
    for split in finetune.scored_splits(job):
        predictions, logits = finetune.predict(network, job, split, runtime)
        finetune.write_predictions(job, split, predictions, logits, folder)
        mark_seen(folder / f"{split}.jsonl", job.seen.get(split, set()))
        if job.settings.predict and split.startswith("test") and job.task.name in finetune.GLUE:
            predicting.write_submission(folder, job.task, split, predictions)
        scores[split] = scores_of(job, split, predictions)
    if job.settings.save_best:
        checkpoint.write(folder / "best.pt", predicting.best_model(job, network))
        print(f"{job.task.name}: saved {folder / 'best.pt'}")
    return history, scores


def mark_seen(path: Path, seen: set[str]) -> None:
    """In a file of predictions, the examples whose text is in training."""
    if seen:
        lines = [json.loads(line) for line in path.read_bytes().splitlines()]
        marked = (line | {"seen": True} if str(line.get("index", line.get("id"))) in seen else line for line in lines)
        write_text(path, "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in marked))


def cross_validate(job: Job, seed: int, seed_folder: Path, runtime: Runtime) -> tuple[History, SplitScores]:
    """The job's dev set is all its rows. Each is predicted by the fold that held it out, and all are scored at once."""
    answers: dict[str, Sequence[Any]] = {}  # by id: the prediction and its probability
    folds = resampling.fold_jobs(job)
    folders = [seed_folder / f"fold{number + 1}" for number in range(len(folds))]
    for number, (fold, folder) in enumerate(zip(folds, folders, strict=True), 1):
        print(f"{job.task.name}, seed {seed}: fold {number} of {len(folds)}")
        make_folder(folder)
        fold = finetune.with_features(fold)
        network, _ = trained(fold, seed, folder, runtime)
        predictions, logits = finetune.predict(network, fold, "dev", runtime)
        probabilities = job.kind.probabilities(fold.examples["dev"], fold.features["dev"], logits)
        answers |= {one.id: pair for one, *pair in zip(fold.examples["dev"], predictions, probabilities, strict=True)}
    for folder in folders:  # each has kept its weights, so that a stopped command goes on after it
        shutil.rmtree(folder)
    dev = job.examples["dev"]
    predictions, probabilities = map(list, zip(*(answers[one.id] for one in dev), strict=True))
    benchmarks.write_labels(seed_folder / "dev.jsonl", dev, job.task.classes, predictions, probabilities)
    return [], {"dev": scores_of(job, "dev", predictions)}
