"""Behind train.py's door: any of its command lines, set up for its loop.

The loop, the step's update, AdamW and the schedule are train.py's. So are the forward pass and the loss, unless the
objective has a loss of its own or is compiled. The paper's objectives also get train.py's corruption and evaluation.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Generator, nn

import data
import train
from extras import checkpoints
from extras.encoders import ENCODERS, first_weights
from extras.objectives import objective_for, parts, system_for
from extras.objectives.base import System
from extras.pretraining import fast, lengths
from extras.pretraining.compiling import Build, compile_step
from extras.pretraining.continuing import Start
from extras.pretraining.settings import Settings
from extras.pretraining.steps import Loss, Monitor, Setup, build_step, evaluation_of
from objectives import STOP_WORDS
from support import cli, feed, identity, monitor, run_folder
from support.checkpoint import Checkpoint
from support.cli import Flags
from support.defaults import Defaults
from support.optimizer import Optimizer
from support.runtime import Runtime, seed_of

# The settings.


def with_defaults(flags: Flags, start: Start | None = None) -> Settings:
    """The command line's flags, over the first weights' defaults, over the recipe's, over the paper's."""
    fixed = start.all_flags() if start else flags
    objective = objective_for(Settings(**fixed), flags)
    papers = Settings(**train.with_defaults(fixed, objective))
    defaults = fast.defaults(papers, fixed, is_fresh=not start) if papers.recipe == "fast" else {}
    if start:
        defaults |= start.defaults(papers.recipe, papers.lr)
    settings = replace(papers, **{name: value for name, value in defaults.items() if name not in fixed})
    return settings if "out" in fixed else replace(settings, out=default_folder(settings, fixed))


def default_folder(settings: Settings, flags: Flags) -> str:
    """The folder's name has a word for each unusual choice."""
    objective = run_folder.title(settings.objective).replace(".py:", ".")
    words = [train.default_folder(replace(settings, objective=objective))]
    if settings.recipe != "paper":
        words.append(settings.recipe)
    if "arch" in flags and (settings.arch, settings.recipe) != ("bert", "paper"):
        words.append(settings.arch)
    if settings.init:
        words.append("init")
    return "-".join(words)


# The set-up.


def set_up(settings: Settings, corpus: data.Corpus, runtime: Runtime, start: Start | None = None) -> Setup:
    """`start` is what --init or --continue-from names, if anything. Nothing is written to the run's folder yet."""
    stop_words = stop_words_for(settings)
    system, own_inputs = system_for(settings, corpus, train.vocabulary_of(corpus, stop_words))
    sequences = train.training_sequences(settings, corpus, system.length)
    held_out = train.held_out_batch(system.batch, corpus.rows(system.length, settings.rows, held_out=True), settings)

    torch.manual_seed(seed_of(settings.seed, "weights"))
    if start:
        network = start.network(system, settings, corpus.tokenizer)
    else:
        config = replace(train.config_of(settings, corpus), segments=system.segments)
        network = system.network(ENCODERS[settings.arch](config))
        if settings.recipe == "fast":
            first_weights.set_up(network, corpus.tokenizer)

    folder = train.folder_of(settings, network, sequences, held_out, evaluation_of(system, network), runtime)
    folder.own_files = parts.files(settings.objective)
    folder.inputs = own_inputs | run_folder.inputs_of(corpus.meta, corpus.tokenizer, stop_words)
    has_numbers = any(len(classes) == 1 for classes in system.heads.values())  # a squared error has no scale to go by
    folder.max_loss *= math.inf if has_numbers else max(settings.loss_weights, default=1)
    code = identity.pretraining_code(settings.recipe, folder.own_files)
    folder.metadata = replace(folder.metadata, code=code, defaults=defaults_after(settings, folder.metadata, start))
    short = corpus.rows(min(lengths.SHORT_LENGTH, system.length), settings.rows) if settings.short_steps else None
    run = Setup(settings, system, network, sequences, held_out, folder, settings.lr, short)
    return start.continue_run(run) if start else run


def stop_words_for(settings: Settings) -> frozenset[str]:
    if settings.stop_words.lower() == "english":
        return STOP_WORDS
    from extras.readers.own_text import read_stop_words

    return read_stop_words(settings.stop_words)


def defaults_after(settings: Settings, papers: Checkpoint, start: Start | None) -> Defaults:
    """What fine-tuning and --init will take from the run's checkpoints, given what they would from the paper's."""
    found = papers.defaults._replace(is_papers=papers.defaults.is_papers and settings.arch == "bert")
    if start:
        found = start.checkpoint.defaults._replace(length=max(start.checkpoint.defaults.length, found.length))
    return fast.defaults_after(found, settings, papers.config, not start) if settings.recipe == "fast" else found


def optimizer_for(network: nn.Module, settings: Settings, runtime: Runtime) -> Optimizer:
    adam = train.adamw(network, runtime)
    if settings.recipe == "fast":
        return fast.Muon(network, adam, runtime.precision, fast.tuning_for(settings))
    return Optimizer(network, adam, runtime.precision)


def announce(run: Setup, runtime: Runtime) -> None:
    labels = run.system.batch(run.sequences, monitor.sampled(len(run.sequences)), Generator().manual_seed(0)).labels
    by_head = labels.unbind(2) if labels.dim() == 3 else [labels]  # a sum has several
    if not labels.is_floating_point():
        for (prefix, classes), own in zip(run.system.heads.items(), by_head, strict=False):
            monitor.note_lopsided_labels(prefix.removesuffix("_") or run.settings.objective, own, classes)
    monitor.announce(run.settings.objective, run.network, len(run.sequences), runtime)
    if run.settings.recipe == "fast" or run.short:
        cli.say(lengths.account(run.settings, run.sequences, run.short))


# The run.


def pretrain(run: Setup, optimizer: Optimizer, runtime: Runtime) -> None:
    settings = run.settings
    folder = run.folder
    log = Monitor(run, optimizer)
    held_out_figures = partial(evaluation_of(run.system, run.network), run.held_out, runtime)
    if settings.init and not folder.saved.step:
        log.write(folder.saved, held_out_figures())

    network: nn.Module = run.network
    own_loss = None
    if settings.compile or type(run.system).loss_sums is not System.loss_sums:
        network, own_loss = Loss(run.network, run.system), log.terms
    build: Build = partial(build_step, run.system, run.sequences, run.seen, runtime, short=run.short)
    if settings.compile and not folder.budget.is_spent(folder.saved):
        network, build = compile_step(network, build, runtime)

    # Each step, with the share of the budget that is spent by the time that it is asked for. All ranks agree on that.
    arguments = ((step, folder.budget.share(step, log.done.seconds)) for step in itertools.count(folder.saved.step))
    decay_share = optimizer.tuning.decay_share if isinstance(optimizer, fast.Muon) else 1.0
    settings = replace(settings, lr=run.peak_lr)
    with feed.steps(build, arguments, runtime) as steps:
        train.loop(settings, network, optimizer, steps, held_out_figures, folder, log, runtime, own_loss, decay_share)


def main(argv: Sequence[str]) -> None:
    flags = cli.parse(Settings, train.__doc__, argv)
    start = Start.of(flags, checkpoints.load)
    settings = with_defaults(flags, start)
    runtime = Runtime(settings.device, settings.precision)
    corpus = train.open_corpus(settings)
    run = set_up(settings, corpus, runtime, start)
    settings = run_folder.settled(settings, flags, run.folder.inputs, run.folder.own_files)
    if settings != run.settings:  # it has another folder, or goes on with the settings that it began with
        run = set_up(settings, corpus, runtime, start)
    runtime.tune(run.network.encoder.config, has_few_shapes=settings.recipe == "fast")
    announce(run, runtime)

    with run.folder.locked(), runtime.process_group():
        optimizer = optimizer_for(run.network.to(runtime.device), settings, runtime)
        run.folder.resume(optimizer, flags)
        if start:
            start.begin(run, optimizer)
        del start  # it holds a second copy of the weights
        pretrain(run, optimizer, runtime)
