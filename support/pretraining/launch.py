"""From settings to a run: checking that all fits together, and building what the loop needs."""

import contextlib
import dataclasses
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

import torch
from torch import Generator, nn

import data
from extras.encoders import ENCODERS
from extras.encoders.own_forward import accepting_packings
from extras.systems import parts, task_type
from model import Config, MaskedLM
from objectives import Vocabulary
from support.cli import UserError, note
from support.corpus.stop_words import read_stop_words
from support.corpus.tokenizer import Tokenizer
from support.files import digest
from support.pretraining import continuing
from support.pretraining.display import Display
from support.pretraining.own_loss import OwnLoss
from support.pretraining.run import CORPUS, Run
from support.pretraining.run_folder import RunFolder
from support.pretraining.settings import PaperSettings, Settings, first_weights, settle
from support.runtime import Runtime, seed_of
from support.seams.task import Task
from support.weights import checkpoint, pretrained
from support.weights.checkpoint import Checkpoint

EVALUATION_TOKENS = 2**17  # held-out rows x their length, at most
SAMPLED_ROWS = 64
LOPSIDED = 0.9  # of all labels in one class; the paper's shuffle has 0.85


@contextlib.contextmanager
def launched(
    given: dict[str, Any], paper_settings: PaperSettings, paper_task: type[Task]
) -> Iterator[tuple[Run, RunFolder, Runtime]]:
    """The run that the flags describe, with its folder locked and its ranks connected."""
    init = first_weights(given)
    settings = settle(given, init, paper_settings)
    runtime = Runtime(settings.device, settings.precision)
    display = Display(shown=runtime.rank == 0)
    if settings.data == "sample":
        display.say("A rehearsal on a small built-in sample. For the real corpus, first run: python data.py wikibooks")
        corpus = data.sample(Path(settings.out, "sample"))
    else:
        corpus = data.Corpus(settings.data)

    run = set_up(settings, corpus, init, paper_task, runtime.ranks)  # before the ranks meet, so none can time out
    if init and settings.init and runtime.rank == 0:
        note_what_init_leaves(run, init, given)
    del init
    if runtime.rank == 0:
        note_lopsided_labels(run)
    runtime.tune(run.network.encoder.config)
    if type(run.task).loss is not Task.loss:
        run = dataclasses.replace(run, task=cast(Task, OwnLoss(run.task, runtime)))
    parameters = sum(p.numel() for p in run.network.parameters())
    display.say(f"{settings.objective}, {parameters:,} parameters, {len(run.rows):,} rows, on {runtime.hardware()}")
    if run.rows_seen:
        display.say(f"going on after {run.rows_seen:,} rows, at a peak learning rate of {run.peak_lr:.3g}")
    folder = RunFolder(run, runtime)
    with folder.locked(), runtime.connected():
        yield run, folder, runtime


def set_up(
    settings: Settings, corpus: data.Corpus, init: Checkpoint | None, paper_task: type[Task], ranks: int = 1
) -> Run:
    if settings.batch_size < ranks:
        raise UserError(f"--batch-size {settings.batch_size} leaves some of the {ranks} ranks without a row")
    tokenizer = corpus.tokenizer
    teacher = pretrained.load(settings.teacher) if settings.teacher else None
    stop_words = read_stop_words(settings.stop_words)
    vocab = Vocabulary.from_texts(tokenizer.texts(), tokenizer.mask_id, stop_words)
    task = task_type(settings.objective, paper_task)(tokenizer, vocab, settings, teacher)

    length = settings.seq_len - task.added_tokens
    if length < 4:
        raise UserError(f"--seq-len is at least {4 + task.added_tokens} for {settings.objective}")
    rows = corpus.rows(length, settings.rows)
    if len(rows) < settings.batch_size:
        raise UserError(f"the corpus has {len(rows)} row(s), too few for a step: lower --batch-size or --seq-len")
    task.check(rows)
    held_out = corpus.rows(length, settings.rows, held_out=True)
    stride = math.ceil(len(held_out) * settings.seq_len / EVALUATION_TOKENS)
    held_out_batch = task.batch(held_out, range(0, len(held_out), stride), Generator().manual_seed(0))

    inputs = {
        CORPUS: corpus.meta["fingerprint"],
        "tokenizer": tokenizer.fingerprint(),
        "--stop-words": digest(sorted(stop_words)),
        "--init": init.hash if init else None,
        "--teacher": teacher.hash if teacher else None,
    }
    torch.manual_seed(seed_of(settings.seed, "weights"))
    network = continued_network(settings, task, init) if init else fresh_network(settings, task)
    run = Run(settings, task, network, rows, held_out_batch, inputs)
    return going_on(run, init) if init and settings.continue_from else run


def going_on(run: Run, earlier: Checkpoint) -> Run:
    """From the row at which the earlier run stopped.

    Warming up to the full learning rate undoes more than a short run can make good, so the rate that was taken over
    is lowered in proportion where the new budget is smaller than all that went before.
    """
    reached = earlier.pretraining
    assert reached
    settings = run.settings
    if reached.inputs[CORPUS] != run.inputs[CORPUS]:
        raise UserError(f"--continue-from was trained on another corpus than {settings.data}: for that, use --init")
    inputs = run.inputs | {"--init": None, "--continue-from": earlier.hash, "lineage": continuing.lineage(earlier)}
    rows_seen = round(reached.epoch * len(run.rows))
    steps = min(run.budget.steps, run.budget.seconds * reached.step / reached.seconds)
    lr_share = min(1.0, steps * settings.batch_size / rows_seen) if settings.lr == earlier.settings["lr"] else 1.0
    return dataclasses.replace(run, inputs=inputs, earlier=earlier.path, rows_seen=rows_seen, lr_share=lr_share)


def note_what_init_leaves(run: Run, init: Checkpoint, given: dict[str, Any]) -> None:
    """A checkpoint of ours gives --init its weights alone."""
    if not init.pretraining:
        return
    was = init.settings
    left = []
    is_same_order = all(was[key] == getattr(run.settings, key) for key in ("seed", "seq_len", "rows"))
    if is_same_order and init.pretraining.inputs[CORPUS] == run.inputs[CORPUS]:
        left.append("replays the rows that it has already seen (another --seed reorders them)")
    if "recipe" not in given and was["recipe"] != run.settings.recipe:
        left.append(f"uses --recipe {run.settings.recipe}, where it had --recipe {was['recipe']}")
    if left:
        note(f"--init takes only the weights, so this run {', and '.join(left)}. To extend a run, use --continue-from")


def note_lopsided_labels(run: Run) -> None:
    """first_char, for one, knows only the letters a to z, and calls any other "other"."""
    numbers = range(0, len(run.rows), math.ceil(len(run.rows) / SAMPLED_ROWS))
    labels = getattr(run.task.batch(run.rows, numbers, Generator().manual_seed(0)), "labels", None)
    if labels is None or labels.is_floating_point():
        return
    by_head = labels.unbind(2) if labels.dim() == 3 else [labels]  # a sum has several
    for (prefix, classes), own in zip(run.task.heads.items(), by_head, strict=False):
        counts = own[own >= 0].bincount(minlength=len(classes))
        if not classes or len(counts) > len(classes) or not counts.any():
            continue
        share = float(counts.max() / counts.sum())
        commonest = classes[int(counts.argmax())]
        if share > (0.5 if commonest == "other" and len(classes) > 2 else LOPSIDED):
            name = prefix.removesuffix("_") or run.settings.objective
            note(
                f"{share:.0%} of {name}'s labels on this corpus are one class, {commonest!r}. Always saying so scores "
                "that accuracy and teaches nothing: read the recall of each class, or choose another objective"
            )


def fresh_network(settings: Settings, task: Task) -> nn.Module:
    positions = max(Config.positions, settings.seq_len + Config.first_position)
    config = Config.of_size(
        settings.size, task.tokenizer.size, positions=positions, segments=task.segments, dropout=settings.dropout
    )
    return task.network(accepting_packings(ENCODERS[settings.arch](config)))


def continued_network(settings: Settings, task: Task, init: Checkpoint) -> nn.Module:
    """The encoder of --init, with its head too if that fits the task."""
    if Tokenizer(init.tokenizer).fingerprint() != task.tokenizer.fingerprint():
        raise UserError(f"--init has another tokenizer than the corpus: prepare it with --tokenizer {settings.init}")
    if settings.seq_len > init.config.max_length:
        raise UserError(f"--init has {init.config.max_length} positions: lower --seq-len to that")
    network = task.network(checkpoint.encoder_of(init, dropout=settings.dropout))
    if parts.title(init.head.kind or "") == parts.title(settings.objective):
        checkpoint.load_weights(network, init.weights)
    elif isinstance(network, MaskedLM) and checkpoint.has_mlm_head(init):
        reused = {name: weight for name, weight in init.weights.items() if not name.startswith("heads.")}  # a sum's
        checkpoint.load_weights(network, network.state_dict() | reused)
    elif os.environ.get("RANK", "0") == "0":
        note(f"--init has no head for {settings.objective}, so the head starts from fresh weights")
    return network
