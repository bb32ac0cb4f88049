"""Pretrain an encoder: torchrun --nproc_per_node 2 train.py --objective shuffle_random --size small

The recipe is the paper's (section 3 and Table 2). That command trains on 64 sequences of up to 512 tokens a step, 32 on
each GPU. Its learning rate rises to 5e-5 over 10,000 steps, and then falls to 0. It stops after five days of training
or 15 epochs, whichever comes first. Until `python data.py wikibooks` has made the corpus, it is only a short rehearsal.

- A step's sequences and their corruption depend on the seed and the step alone, and its dropout also on the rank.
  So there is no random state to save, and a resumed run equals an unbroken one.
- Every rank corrupts the whole batch and takes its share, which gives it the loss's divisor with no communication.
  Worker processes do that ahead of the step, so the time that an objective is given goes to its network.
- A run has a time limit and a step limit. The learning rate follows whichever is further along. So do the
  "days": five equal parts of the run, each of which ends in a checkpoint, from day1.pt to day5.pt.

Shapes: B sequences of up to T tokens, of which S are scored. `main` hands whatever is beyond the paper to extras/.
"""

import contextlib
import itertools
import math
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import support.threads  # noqa: F401

import torch
from torch import Generator, Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import data
from model import SIZES, Config, Encoder, MaskedLM, Network, Packing, TokenClassifier, true_positions
from objectives import IGNORE, OBJECTIVES, STOP_WORDS, Objective, Vocabulary, loss_sum
from support import cli, feed, monitor, run_folder
from support.budget import LIMITS, Budget, Progress, running_clock
from support.cli import Flags, Role, UserError
from support.files import Record
from support.optimizer import Optimizer
from support.run_folder import RunFolder
from support.runtime import PRECISION_HELP, PRECISIONS, Runtime, device_name, seed_of

__all__ = ["Settings", "main"]


# The paper's Table 2. The rest of it is in the flags below.

ADAM_BETAS = (0.9, 0.999)
ADAM_EPSILON = 1e-8
WEIGHT_DECAY = 0.01
WARM_UP_STEPS = 10_000
WARM_UP_SHARE = 0.06  # ours: warm-up ends here in a run too short for the paper's
MAX_GRADIENT_NORM = 1.0  # from the authors' code
HELD_OUT_TOKENS = 2**17  # ours: at most so many are evaluated


# The flags and their defaults.

size_name = cli.checked(str, lambda size: Config.of_size(size, 1), f"{', '.join(SIZES)} or L4-H256-A4 (A dividing H)")
# An objective with one name in its classes predicts a number, as none of the paper's does. extras/ trains those.
OBJECTIVE_NAMES = [name for name, objective in OBJECTIVES.items() if len(objective.classes) != 1]

paper = partial(cli.option, group="the paper's settings")
shorter = partial(cli.option, group="a shorter or another run")
machine = partial(cli.option, group="the machine", role=Role.OTHER)
output = partial(cli.option, group="output", role=Role.OTHER)


@dataclass(frozen=True)
class Settings:
    """The defaults are those of the paper's small shuffle_random model. `with_defaults` fits them to any other."""

    objective: str = paper("shuffle_random", "what the model learns to predict", OBJECTIVE_NAMES)
    size: str = paper("small", f"{', '.join(SIZES)}, or layers, width and heads as in L4-H256-A4", size_name)
    data: str = paper("corpora/wikibooks", "a corpus from data.py, or sample for a short trial", cli.path, Role.INPUT)
    days: int = paper(5, "the run has this many equal parts, each ending in a dayN.pt", cli.count)
    epochs: float | None = paper(15, "the most passes over the corpus (default: 15 for small, else 10)", cli.positive)
    batch_size: int = paper(64, "sequences per step, over all ranks (default: 64; 32 for base)", cli.count)
    seq_len: int = paper(512, "the most tokens in a sequence", cli.at_least(4))
    lr: float = paper(5e-5, "the peak learning rate (default: the paper's for the objective and size)", cli.positive)
    dropout: float = paper(0.1, "the dropout probability", cli.probability)
    rate: float | None = paper(None, "the corruption rate (default: the objective's)", cli.fraction)

    day_length: float | None = shorter(
        24 * 3600.0, "the time limit for each of the --days (default: 24h; no limit with --steps)", cli.duration
    )
    steps: int | None = shorter(None, "train for this many steps, in place of the default time and epochs", cli.count)
    seed: int = shorter(1, "the random seed of the weights, data order and corruption", cli.at_least(0))
    rows: str = shorter("doc", "doc keeps a sequence within one document; full lets it cross them", ["doc", "full"])

    device: str = machine("auto", "cpu, mps (one process), cuda or cuda:N", device_name)
    precision: str = machine("auto", PRECISION_HELP, list(PRECISIONS))
    micro_batch_size: int | None = machine(
        None, "sequences a forward pass (default: 32; on a CPU, 4,096 tokens)", cli.count
    )

    out: str = output("runs/OBJECTIVE-SIZE-CORPUS-seedSEED", "the run folder", cli.path)
    log_every: int = output(monitor.LOG_EVERY, "steps between lines of the log", cli.count)
    eval_every: int | None = output(None, "steps between held-out losses (default: 5,000, and each day)", cli.count)
    save_every: float = output(15 * 60, "training time between saves", cli.duration)
    exit_after: float | None = output(None, "save and stop this long after the launch", cli.duration)
    allow_edits: bool = output(False, "resume the run although you have edited the code since, and record that", bool)


REHEARSAL = {"day_length": 20.0, "seq_len": 128, "batch_size": 8, "log_every": 10}  # a short run on the built-in sample


def with_defaults(flags: Flags, objective: Objective) -> Flags:
    """The command line's flags, over the defaults that depend on them."""
    size = usual_name(flags.get("size", Settings.size))
    corpus = corpus_name(flags)
    defaults: Flags = {
        "epochs": 15 if size == "small" else 10,
        "batch_size": 32 if size == "base" else 64,  # over both of the paper's GPUs
        # 1e-4 for mlm, token_type and first_char, and 5e-5 for shuffle, random and shuffle_random.
        # At size base, first_char has 5e-5 and shuffle 1e-5. objectives.OBJECTIVES holds them.
        "lr": objective.lr_base if size == "base" else objective.lr,
    }
    if corpus == "sample":
        defaults |= REHEARSAL
    if flags.get("steps"):
        defaults |= {"epochs": None, "day_length": None}
    if flags.get("rate") and flags["rate"] > objective.max_rate:
        raise UserError(f"--rate is at most {objective.max_rate} for {flags.get('objective', Settings.objective)}")
    return defaults | flags | {"size": size, "data": corpus}


def usual_name(size: str) -> str:
    """L4-H512-A8 is small."""
    return next((name for name, shape in SIZES.items() if shape == size), size)


def corpus_name(flags: Flags) -> str:
    """With no corpus and no budget, the run is a rehearsal on the built-in sample."""
    if "data" in flags or Path(Settings.data).exists():
        return flags.get("data", Settings.data)
    if flags.keys() & {"days", *LIMITS}:
        raise UserError("a budget needs a corpus: give --data CORPUS or --data sample, or run data.py wikibooks")
    return "sample"


def default_folder(settings: Settings) -> str:
    return f"runs/{settings.objective}-{settings.size}-{Path(settings.data).resolve().name}-seed{settings.seed}"


# From ids to micro-batches.


class Batch(NamedTuple):
    """Corrupted sequences. Every field is (B, T)."""

    ids: Tensor
    mask: Tensor  # false on padding
    labels: Tensor  # IGNORE where a token is not scored


class Scored(NamedTuple):
    """The S tokens that have a label."""

    tokens: Tensor  # (S,) each one's index among the tokens that are not padding
    labels: Tensor  # (S,)

    @classmethod
    def of(cls, labels: Tensor, mask: Tensor) -> "Scored":
        packed = labels[mask]
        tokens = true_positions(packed != IGNORE)
        return cls(tokens, packed[tokens])


class MicroBatch(NamedTuple):
    """What one forward pass takes. Its real and its scored tokens are found beforehand, so a GPU never has to wait."""

    ids: Tensor  # (B, T)
    packing: Packing  # in place of the mask: the encoder skips the padding
    scored: Scored

    @classmethod
    def of(cls, batch: Batch) -> "MicroBatch":
        return cls(batch.ids, Packing.of(batch.mask), Scored.of(batch.labels, batch.mask))


class Step(NamedTuple):
    micro_batches: list[MicroBatch]  # this rank's
    n_scored: Tensor  # on all ranks. It is the N of equations 1 and 2, but for the batch, as in the authors' code
    tokens: int  # over all ranks
    epoch: float  # once the step is taken


def build_step(settings: Settings, sequences: data.Rows, vocab: Vocabulary, runtime: Runtime, step: int) -> Step:
    """Draw a step's sequences and corrupt them, alike on every rank, and keep this rank's share."""
    numbers = sequences.for_step(step, settings.batch_size, settings.seed)
    rng = Generator().manual_seed(seed_of(settings.seed, "corruption", step))
    batch = corrupt(settings, vocab, sequences, numbers, rng)
    micro_batches = [MicroBatch.of(take(batch, chosen)) for chosen in deal(batch, settings, runtime)]
    epoch = (step + 1) * settings.batch_size / len(sequences)
    return Step(micro_batches, torch.tensor(count_scored(batch.labels)), int(batch.mask.sum()), epoch)


def corrupt(
    settings: Settings, vocab: Vocabulary, sequences: data.Rows, numbers: Sequence[int], rng: Generator
) -> Batch:
    """shuffle_random, for one, moves 10% of the tokens, replaces 10%, and labels each original, shuffled or random."""
    ids = torch.from_numpy(sequences.batch(numbers))  # (B, T)
    rate = [settings.rate] if settings.rate else []
    corrupted, labels = OBJECTIVES[settings.objective].corrupt(ids, vocab, rng, *rate)
    return Batch(corrupted, ids != sequences.corpus.tokenizer.pad_id, labels)


def deal(batch: Batch, settings: Settings, runtime: Runtime) -> list[Tensor]:
    """Which sequences each of this rank's micro-batches gets. Dealing by length evens the ranks' work."""
    mine = batch.mask.sum(1).argsort(descending=True, stable=True)[runtime.rank :: runtime.ranks]
    size = settings.micro_batch_size or (32 if runtime.device.type == "cuda" else max(1, 4096 // settings.seq_len))
    return [mine[first : first + size] for first in range(0, len(mine), size)]


def take(batch: Batch, chosen: Tensor) -> Batch:
    longest = batch.mask[chosen].sum(1).max()
    return type(batch)(*(field[chosen, :longest] for field in batch))


def count_scored(labels: Tensor) -> int:
    return max(1, int((labels != IGNORE).sum()))


# The step.

OwnLoss = Callable[[nn.Module, MicroBatch, Tensor], Tensor]  # for an objective that is not the paper's


def train_step(
    network: nn.Module, optimizer: Optimizer, step: Step, lr: float, runtime: Runtime, own_loss: OwnLoss | None = None
) -> tuple[Tensor, Tensor]:
    """One update. Returns this rank's share of the mean loss, and the gradient's norm."""
    total = torch.zeros((), device=runtime.device)
    for micro in step.micro_batches:
        with contextlib.ExitStack() as context:
            if isinstance(network, DistributedDataParallel) and micro is not step.micro_batches[-1]:
                context.enter_context(network.no_sync())  # gradients cross ranks once, with the last micro-batch
            with runtime.autocast():  # to bf16 or fp16, where that is faster
                if own_loss:
                    loss = own_loss(network, micro, step.n_scored)
                else:
                    logits = network(micro.ids, micro.packing, scored=micro.scored.tokens)  # (S, outputs)
                    loss = loss_sum(logits, micro.scored.labels) / step.n_scored  # cross-entropy: equation 1 or 2
            optimizer.backward(loss * runtime.ranks)  # DDP averages over ranks, where we want the sum
        total += loss.detach()
    norm = optimizer.gradient_norm()
    clip = (norm / MAX_GRADIENT_NORM).clamp(min=1.0)  # what clip_grad_norm_ would divide the gradients by
    optimizer.step(lr, clip)  # divides them, steps and clears them; a step that is not finite is skipped
    return total, norm


def adamw(network: nn.Module, runtime: Runtime) -> torch.optim.AdamW:
    """The paper says Adam. In the authors' code the weight decay is decoupled, and spares biases and norms."""
    groups: list[Record] = [
        {"params": [weight for weight in network.parameters() if weight.ndim >= 2]},
        {"params": [weight for weight in network.parameters() if weight.ndim < 2], "weight_decay": 0.0},
    ]
    fused = runtime.device.type != "mps"
    return torch.optim.AdamW(groups, betas=ADAM_BETAS, eps=ADAM_EPSILON, weight_decay=WEIGHT_DECAY, fused=fused)


def schedule(done: Progress, budget: Budget, decay_share: float = 1.0) -> float:
    """The share of the peak learning rate for the next step: a line up to 1, then a line down to 0.

    With a lower `decay_share` than the paper's 1, it stays at the peak until only that share of the run is left.
    """
    rising_by_steps = (done.step + 1) / WARM_UP_STEPS
    rising_by_share = budget.share(done.step + 1, done.seconds) / WARM_UP_SHARE
    rising = max(rising_by_steps, rising_by_share)

    spent = budget.share(done.step, done.seconds)  # of the steps or of the time, whichever is more
    spent_in_warm_up_steps = spent * WARM_UP_STEPS / max(done.step, 1)  # at the pace so far
    peak_at = min(WARM_UP_SHARE, spent_in_warm_up_steps)  # the share of the run at which warm-up ends
    falling = (1 - spent) / min(1 - peak_at, decay_share)
    return min(1.0, rising, falling)


def budget_of(settings: Settings, sequences: int) -> Budget:
    """The run ends at its step limit or at its time limit, whichever comes first."""
    epoch_steps = (settings.epochs or math.inf) * sequences / settings.batch_size
    steps = math.ceil(min(settings.steps or math.inf, epoch_steps))
    return Budget(steps, settings.days * (settings.day_length or math.inf), settings.days)


# The run.


def pretrain(settings: Settings, flags: Flags) -> None:
    """Set up the text, the network and the run's folder, and then train. Each rank is a process that runs this."""
    runtime = Runtime(settings.device, settings.precision)
    corpus = open_corpus(settings)
    inputs = run_folder.inputs_of(corpus.meta, corpus.tokenizer)
    settings = run_folder.settled(settings, flags, inputs)  # a run that has begun keeps the settings that it began with
    objective = OBJECTIVES[settings.objective]
    vocab = vocabulary_of(corpus)
    sequences = training_sequences(settings, corpus, settings.seq_len)
    batch_of = partial(corrupt, settings, vocab)
    held_out = held_out_batch(batch_of, corpus.rows(settings.seq_len, settings.rows, held_out=True), settings)

    torch.manual_seed(seed_of(settings.seed, "weights"))
    network = with_head(Encoder(config_of(settings, corpus)), objective)
    runtime.tune(network.encoder.config)

    figures_of = partial(evaluate, settings, network)
    folder = folder_of(settings, network, sequences, held_out, figures_of, runtime)
    sample = batch_of(sequences, monitor.sampled(len(sequences)), Generator().manual_seed(0))
    monitor.note_lopsided_labels(settings.objective, sample.labels, objective.classes)
    monitor.announce(settings.objective, network, len(sequences), runtime)

    with folder.locked(), runtime.process_group():  # the ranks meet after all slow work, so that none can time out
        network.to(runtime.device)
        optimizer = Optimizer(network, adamw(network, runtime), runtime.precision)
        folder.resume(optimizer, flags)  # loads last.pt, if there is one
        build = partial(build_step, settings, sequences, vocab, runtime)
        with feed.steps(build, zip(itertools.count(folder.saved.step)), runtime) as steps:  # built ahead, in workers
            log = monitor.Monitor(folder, optimizer)
            loop(settings, network, optimizer, steps, partial(figures_of, held_out, runtime), folder, log, runtime)


def loop(
    settings: Settings,
    network: nn.Module,
    optimizer: Optimizer,
    steps: Iterator[Step],
    held_out_figures: Callable[[], Record],
    folder: RunFolder,
    log: monitor.Monitor,
    runtime: Runtime,
    own_loss: OwnLoss | None = None,
    decay_share: float = 1.0,
) -> None:
    """Train until the budget is spent, or until a signal or --exit-after asks to stop."""
    if runtime.ranks > 1:
        network = DistributedDataParallel(network, gradient_as_bucket_view=True)  # no device_ids: we move the inputs
    done = folder.saved  # steps, tokens and seconds so far
    with running_clock(runtime, done.seconds, settings.exit_after) as clock:  # it counts training time alone
        while not folder.budget.is_spent(done) and not clock.stop:
            with folder.saving_on_failure(optimizer, done):
                step = next(steps)
                lr = settings.lr * schedule(done, folder.budget, decay_share)
                torch.manual_seed(seed_of(settings.seed, "dropout", done.step, runtime.rank))
                loss, norm = train_step(network, optimizer, step, lr, runtime, own_loss)
            done = Progress(done.step + 1, step.epoch, done.tokens + step.tokens, clock.tick())

            figures = {}
            if log.evaluation_due(done):
                with clock.paused():
                    figures = held_out_figures()
            log.step(done, loss, lr, norm, figures)  # which also ends a run whose gradients stay non-finite
            if folder.save_due(done) or clock.stop:  # last.pt, and dayN.pt where a day has ended
                with clock.paused():
                    folder.save(optimizer, done, clock.stop, folder.trial_loss())
    log.close(done)


@torch.no_grad()
def evaluate(settings: Settings, network: Network, held_out: Batch, runtime: Runtime) -> Record:
    """The loss and the accuracy on a held-out batch, whose corruption never changes."""
    network.eval()
    tally = monitor.Tally(OBJECTIVES[settings.objective].classes)
    for chosen in deal(held_out, settings, runtime):
        micro = feed.deliver(MicroBatch.of(take(held_out, chosen)), runtime)
        with runtime.autocast():
            logits = network(micro.ids, micro.packing, scored=micro.scored.tokens)
        loss = loss_sum(logits, micro.scored.labels).cpu() / count_scored(held_out.labels)
        tally.add(loss, logits, micro.scored.labels, len(chosen))
    network.train()
    return tally.figures(runtime)


# The parts of the set-up.


def open_corpus(settings: Settings) -> data.Corpus:
    if settings.data != "sample":
        return data.Corpus(settings.data)
    cli.say("A rehearsal on a built-in sample. For the paper's corpus (18 GB): python data.py wikibooks")
    return data.sample(Path(settings.out, "sample"))


def vocabulary_of(corpus: data.Corpus, stop_words: Collection[str] = STOP_WORDS) -> Vocabulary:
    vocab = Vocabulary.from_texts(corpus.tokenizer.texts(), corpus.tokenizer.mask_id, stop_words)
    return replace(vocab, counts=torch.tensor(corpus.counts()))


def training_sequences(settings: Settings, corpus: data.Corpus, length: int) -> data.Rows:
    sequences = corpus.rows(length, settings.rows)
    if len(sequences) < settings.batch_size:
        advice = "too few for a step: lower --batch-size or --seq-len"
        raise UserError(f"the corpus has {len(sequences)} sequence(s), {advice}")
    return sequences


def held_out_batch(batch_of: Callable[..., Batch], held_out: data.Rows, settings: Settings) -> Batch:
    """At most HELD_OUT_TOKENS, from all over the held-out text. Every run corrupts them from the same seed."""
    stride = math.ceil(len(held_out) * settings.seq_len / HELD_OUT_TOKENS)
    return batch_of(held_out, range(0, len(held_out), stride), Generator().manual_seed(0))


def config_of(settings: Settings, corpus: data.Corpus) -> Config:
    positions = max(Config.positions, settings.seq_len + Config.first_position)
    return Config.of_size(settings.size, corpus.tokenizer.size, positions=positions, dropout=settings.dropout)


def with_head(encoder: Encoder, objective: Objective) -> TokenClassifier | MaskedLM:
    """A `wide` head pads its logits to a width that a GPU is fast at, which leaves the loss as it is."""
    return TokenClassifier(encoder, objective.outputs) if objective.classes else MaskedLM(encoder, wide=True)


def folder_of(
    settings: Settings,
    network: Network,
    sequences: data.Rows,
    held_out: Batch,
    figures_of: Callable[[Batch, Runtime], Record],
    runtime: Runtime,
) -> RunFolder:
    """Before each save, the folder tries the weights on a few held-out sequences."""
    if settings.batch_size < runtime.ranks:
        raise UserError(f"--batch-size {settings.batch_size} leaves some of the {runtime.ranks} ranks no sequence")
    corpus = sequences.corpus
    few = type(held_out)(*(field[: run_folder.TRIAL_SEQUENCES] for field in held_out))
    return RunFolder(
        metadata=run_folder.metadata_of(settings, network, corpus.tokenizer, corpus.meta, sequences.longest()),
        result_flags=run_folder.result_flags_of(type(settings)),
        inputs=run_folder.inputs_of(corpus.meta, corpus.tokenizer),
        sources=corpus.meta["sources"],
        network=network,
        budget=budget_of(settings, len(sequences)),
        runtime=runtime,
        trial_loss=lambda: figures_of(few, runtime.alone())["val_loss"],
    )


# The command.


def main(argv: Sequence[str] | None = None) -> None:
    argv = sys.argv[1:] if argv is None else argv
    flags = cli.unless_beyond_the_paper(partial(cli.parse_paper_flags, Settings, __doc__), argv)
    if flags is None:  # a flag or the objective is beyond the paper
        from extras.pretraining import command

        return command.main(argv)
    settings = Settings(**with_defaults(flags, OBJECTIVES[flags.get("objective", Settings.objective)]))
    pretrain(replace(settings, out=flags.get("out", default_folder(settings))), flags)


if __name__ == "__main__":
    cli.run(main, memory_advice="lower --micro-batch-size, which does not change the result")
