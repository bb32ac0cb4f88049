"""Pretrain an encoder: torchrun --nproc_per_node 2 train.py --objective shuffle_random --size small

The recipe is the paper's (section 3 and Table 2). The file has the flags and their defaults, then one step from text
to update, and then the run.

- A step's sequences and their corruption depend on the seed and the step alone, and its dropout also on the rank.
  So there is no random state to save, and a resumed run equals an unbroken one.
- Every rank corrupts the whole batch and takes its share, which gives it the loss's divisor with no communication.
  Worker processes do that ahead of the step, so the time that an objective is given goes to its network.
- A run has a time limit and a step limit. The learning rate follows whichever is further along. So do the
  "days": five equal parts of the run, each of which ends in a checkpoint, from day1.pt to day5.pt.

Shapes are as in model.py. Nothing from extras/ is imported unless a flag asks for something that is not in the paper.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar

import torch
import torch.distributed as dist
import torch.distributed.nn  # if imported after the process group starts, it keeps the group's threads alive at exit
from torch import Generator, Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import data
from model import SIZES, Config, Encoder, MaskedLM, Network, Packing, TokenClassifier, true_positions
from objectives import IGNORE, OBJECTIVES, STOP_WORDS, Objective, Vocabulary, loss_sum
from support import checkpoint, cli, feed, files, identity, monitor, run_folder
from support.budget import LIMITS, Budget, Progress, running_clock
from support.checkpoint import Checkpoint, Head
from support.cli import Flags, Role, UserError
from support.defaults import Defaults, after_pretraining
from support.monitor import Heads, Outputs
from support.optimizer import Optimizer
from support.run_folder import RunFolder
from support.runtime import PRECISION_HELP, PRECISIONS, Runtime, device_name, seed_of
from support.tokenizer import Tokenizer

if TYPE_CHECKING:
    from extras.continuing import Start

__all__ = ["Settings", "main"]


# The paper's Table 2. The rest of it is in the flags below, and its peak learning rates in objectives.OBJECTIVES.

ADAM_BETAS = (0.9, 0.999)
ADAM_EPSILON = 1e-8
WEIGHT_DECAY = 0.01
WARM_UP_STEPS = 10_000
WARM_UP_SHARE = 0.06  # ours: warm-up ends here in a run too short for the paper's
MAX_GRADIENT_NORM = 1.0  # from the authors' code
HELD_OUT_TOKENS = 2**17  # ours: at most so many are evaluated


# The flags.

OBJECTIVE_HELP = (
    f"{', '.join(OBJECTIVES)}; from extras/, repeated, mlm_nsp, mlm_sop, mlm_whole_word, mlm_span, "
    "electra, bart, distill; your own, as my.py:NAME; or a sum, as mlm+shuffle"
)
CORRUPTIONS = ("permute", "rotate", "infill", "delete", "mask")  # BART's, in the order in which they are applied

size_name = cli.checked(str, lambda size: Config.of_size(size, 1), f"{', '.join(SIZES)} or L4-H256-A4 (A dividing H)")
arch_name = cli.checked(str, checkpoint.encoder_class, "bert, modern, modernbert, convbert or electra")

paper = partial(cli.option, group="the paper's settings")
shorter = partial(cli.option, group="a shorter or another run")
beyond = partial(cli.option, group="beyond the paper")
machine = partial(cli.option, group="the machine", role=Role.OTHER)
output = partial(cli.option, group="output", role=Role.OTHER)


@dataclass(frozen=True)
class Settings:
    """The defaults are those of the paper's small shuffle_random model. `with_defaults` fits them to any other."""

    objective: str = paper("shuffle_random", f"{OBJECTIVE_HELP} (default: shuffle_random, or that of --init)")
    size: str = paper("small", f"{', '.join(SIZES)}, or layers, width and heads as in L4-H256-A4", size_name)
    data: str = paper("corpora/wikibooks", "a corpus from data.py, or sample for a short trial", cli.path, Role.INPUT)
    days: int = paper(5, "the run has this many equal parts, each ending in a dayN.pt", cli.count)
    epochs: float | None = paper(
        15, "at most this many passes over the corpus (default: 15 for small, else 10)", cli.positive
    )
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
    rows: str = shorter(
        "doc", "doc keeps a sequence within one document; full lets it cross documents", ["doc", "full"]
    )
    stop_words: str = shorter("english", "for token_type and stop_word: a file, or an NLTK language", str, Role.INPUT)

    recipe: str = beyond(
        "paper", "fast learns far more in a short run; it changes the defaults above", ["paper", "fast"]
    )
    arch: str = beyond("bert", "the encoder: bert, modern, modernbert, convbert or electra", arch_name)
    init: str | None = beyond(None, "start from a checkpoint, or a Hugging Face folder or id", cli.path, Role.INPUT)
    continue_from: str | None = beyond(None, "extend this checkpoint's run by the budget given", cli.path, Role.INPUT)
    final_rate: float | None = beyond(None, "the corruption rate moves from --rate to this over the run", cli.fraction)
    loss_weights: tuple[float, ...] = beyond((), "one for each part of a sum (default: 1)", cli.positive, nargs="+")
    teacher: str | None = beyond(
        None, "a masked LM's checkpoint, folder or Hub id", cli.path, Role.INPUT, only_for="distill"
    )
    temperature: float = beyond(2.0, "softens the teacher's probabilities", cli.positive, only_for="distill")
    corruptions: tuple[str, ...] = beyond(
        ("permute", "infill"), "what is done to the text", CORRUPTIONS, only_for="bart", nargs="+"
    )

    device: str = machine("auto", "cpu, mps (one process), cuda or cuda:N", device_name)
    precision: str = machine("auto", PRECISION_HELP, list(PRECISIONS))
    micro_batch_size: int | None = machine(
        None, "sequences a forward pass (default: 32; on a CPU, 4,096 tokens)", cli.count
    )
    compile: bool = machine(False, "compile the network and its loss, as CUDA graphs", bool, negatable=True)

    out: str = output("runs/OBJECTIVE-SIZE-CORPUS-seedSEED", "the run folder", cli.path)
    log_every: int = output(monitor.LOG_EVERY, "steps between lines of the log", cli.count)
    eval_every: int | None = output(None, "steps between held-out losses (default: 5,000, and each day)", cli.count)
    save_every: float = output(15 * 60, "training time between saves", cli.duration)
    exit_after: float | None = output(None, "save and stop this long after the launch", cli.duration)
    tensorboard: bool = output(False, "also write the log as TensorBoard events", bool)


REHEARSAL = {"day_length": 20.0, "seq_len": 128, "batch_size": 8, "log_every": 10}  # a short run on the built-in sample


def with_defaults(typed: Flags, start: Start | None = None) -> Settings:
    """The flags that the user typed, over all the defaults. A later line overrides an earlier one."""
    given = start.flags() if start else typed
    given = given | {"data": corpus_name(given), "size": usual_name(given.get("size", Settings.size))}
    asked = Settings(**given)
    objective = objective_for(asked, typed)

    defaults: Flags = {
        "epochs": 15 if asked.size == "small" else 10,
        "batch_size": 32 if asked.size == "base" else 64,  # over both of the paper's GPUs
        "lr": objective.lr_base if asked.size == "base" else objective.lr,
    }
    if asked.data == "sample":
        defaults |= REHEARSAL
    if asked.steps:
        defaults["epochs"] = None
    if asked.steps and "days" not in typed:
        defaults["day_length"] = None
    if asked.recipe == "fast":
        from extras import fast

        defaults |= fast.defaults(asked, given, is_fresh=not start)
    if start:
        defaults |= start.defaults(asked.recipe, defaults["lr"])

    settings = Settings(**defaults | given)
    return settings if "out" in given else replace(settings, out=default_folder(settings, given))


def corpus_name(given: Flags) -> str:
    """With no corpus and no budget, the run is a rehearsal on the built-in sample."""
    if "data" in given or Path(Settings.data).exists():
        return given.get("data", Settings.data)
    if given.keys() & {"days", *LIMITS}:
        raise UserError("a budget needs a corpus: give --data CORPUS or --data sample, or run data.py wikibooks")
    return "sample"


def usual_name(size: str) -> str:
    """L4-H512-A8 is small."""
    return next((name for name, shape in SIZES.items() if shape == size), size)


def default_folder(settings: Settings, given: Flags) -> str:
    """The folder's name has a word for each unusual choice."""
    objective = run_folder.title(settings.objective).replace(".py:", ".")
    words = [objective, settings.size, Path(settings.data).resolve().name, f"seed{settings.seed}"]
    if settings.recipe != "paper":
        words.append(settings.recipe)
    if "arch" in given and (settings.arch, settings.recipe) != ("bert", "paper"):
        words.append(settings.arch)
    if settings.init:
        words.append("init")
    return f"runs/{'-'.join(words)}"


# From text to a loss.


class Batch(NamedTuple):
    """A step's corrupted sequences. Every field is (B, T)."""

    ids: Tensor
    mask: Tensor  # false on padding
    labels: Tensor  # IGNORE where a token is not scored


class Scored(NamedTuple):
    """The S tokens that have a label."""

    tokens: Tensor  # (S,) each one's index among the N real tokens
    labels: Tensor  # (S,)

    @classmethod
    def of(cls, labels: Tensor, mask: Tensor) -> Scored:
        packed = labels[mask]
        tokens = true_positions(packed != IGNORE)
        return cls(tokens, packed[tokens])


class Inputs(NamedTuple):
    """A micro-batch, with its real and its scored tokens found beforehand, so that a GPU never has to wait."""

    ids: Tensor
    packing: Packing  # in place of the mask
    scored: Scored


@dataclass
class TokenTask:
    """One of the paper's objectives, with its head and its loss."""

    objective: Objective
    tokenizer: Tokenizer
    vocab: Vocabulary
    rate: float | None  # None for the objective's own
    length: int  # of the corpus's sequences
    segments: int = 1  # rows of the encoder's segment table, as in RoBERTa

    @property
    def heads(self) -> Heads:
        return {"": self.objective.classes}

    def network(self, encoder: Encoder) -> Network:
        return with_head(encoder, self.objective)

    def batch(self, rows: data.Rows, numbers: Sequence[int], rng: Generator, progress: float = 0.0) -> Batch:
        ids = torch.from_numpy(rows.batch(numbers))  # (B, T)
        corrupted, labels = self.corrupt(ids, rng)
        return Batch(corrupted, ids != self.tokenizer.pad_id, labels)

    def corrupt(self, ids: Tensor, rng: Generator) -> tuple[Tensor, Tensor]:
        if self.rate is None:
            return self.objective.corrupt(ids, self.vocab, rng)
        return self.objective.corrupt(ids, self.vocab, rng, self.rate)

    def counts(self, batch: Batch) -> list[int]:
        """The N of equations 1 and 2."""
        return [count_scored(batch.labels)]

    def pack(self, batch: Batch) -> Inputs:
        return Inputs(batch.ids, Packing.of(batch.mask), Scored.of(batch.labels, batch.mask))

    def loss_sums(self, network: Network, inputs: Inputs) -> tuple[list[Tensor], Outputs]:
        """Equation 1 or 2, without its 1 / N."""
        logits = network(inputs.ids, inputs.packing, scored=inputs.scored.tokens)  # (S, outputs)
        return [loss_sum(logits, inputs.scored.labels)], [(logits, inputs.scored.labels)]


def with_head(encoder: Encoder, objective: Objective) -> TokenClassifier | MaskedLM:
    return TokenClassifier(encoder, objective.outputs) if objective.classes else MaskedLM(encoder, wide=True)


def count_scored(labels: Tensor) -> int:
    return max(1, int((labels != IGNORE).sum()))


TaskBatch = TypeVar("TaskBatch")
TaskInputs = TypeVar("TaskInputs")


class Task(Protocol[TaskBatch, TaskInputs]):
    """What a step uses of TokenTask. An objective with a network of its own has the same: see extras/systems."""

    segments: int

    @property
    def length(self) -> int: ...
    @property
    def heads(self) -> Heads: ...
    def network(self, encoder: Encoder) -> Network: ...
    def batch(self, rows: data.Rows, numbers: Sequence[int], rng: Generator, progress: float = 0.0) -> TaskBatch: ...
    def counts(self, batch: TaskBatch) -> list[int]: ...
    def pack(self, batch: TaskBatch) -> TaskInputs: ...
    def loss_sums(self, network: Network, inputs: TaskInputs) -> tuple[list[Tensor], Outputs]: ...


@dataclass(frozen=True)
class Run:
    settings: Settings
    task: Task[Any, Any]
    network: Network
    sequences: data.Rows  # to train on
    held_out: Batch
    inputs: identity.Inputs  # hashes of the files that it reads
    about: Checkpoint  # what its checkpoints hold beside the network's weights
    peak_lr: float
    seen: int = 0  # sequences, by the runs that it continues


class Step(NamedTuple):
    micro_batches: list[Inputs]  # this rank's
    counts: Tensor  # for each term of the loss, the tokens that it scores over all ranks and micro-batches
    tokens: int  # over all ranks
    epoch: float  # once the step is taken


def build_step(run: Run, runtime: Runtime, step: int, progress: float = 0.0) -> Step:
    """Draw a step's sequences and corrupt them, alike on every rank. `progress` is the share of the budget spent."""
    settings = run.settings
    numbers = run.sequences.for_step(step, settings.batch_size, settings.seed, run.seen)
    rng = Generator().manual_seed(seed_of(settings.seed, "corruption", step))
    batch = run.task.batch(run.sequences, numbers, rng, progress)
    counts = torch.tensor(run.task.counts(batch))
    epoch = (run.seen + (step + 1) * settings.batch_size) / len(run.sequences)
    return Step(micro_batches(run, batch, runtime), counts, int(batch.mask.sum()), epoch)


def micro_batches(run: Run, batch: Batch, runtime: Runtime) -> list[Inputs]:
    """This rank's share of the batch. Dealing it out by length evens the ranks' work and keeps padding short."""
    lengths = batch.mask.sum(1)
    mine = lengths.argsort(descending=True, stable=True)[runtime.rank :: runtime.ranks]
    size = run.settings.micro_batch_size
    if not size:
        size = 32 if runtime.device.type == "cuda" else max(1, 4096 // run.settings.seq_len)
    count = math.ceil(len(mine) / size)
    packed = []
    for number in range(count):
        if run.settings.compile:  # dealt out again, so that micro-batches are alike and a few shapes hold them all
            chosen = mine[number::count]
        else:
            chosen = mine[number * size : (number + 1) * size]
        longest = lengths[chosen[0]]
        packed.append(run.task.pack(type(batch)(*(field[chosen, :longest] for field in batch))))
    return packed


class Loss(nn.Module):
    """The network together with its loss. This is what DDP wraps."""

    def __init__(self, network: Network, task: Task[Any, Any]) -> None:
        super().__init__()
        self.network = network
        self.task = task

    def forward(self, inputs: Inputs) -> Tensor:
        sums, _ = self.task.loss_sums(self.network, inputs)
        return torch.stack(sums)  # (terms,)


# From the loss to an update.


def train_step(
    loss_of: nn.Module, optimizer: Optimizer, step: Step, lr: float, runtime: Runtime
) -> tuple[Tensor, Tensor]:
    """One update. Returns this rank's share of each term's mean loss, and the gradient's norm."""
    dtype = runtime.autocast_dtype  # bf16 or fp16; None for fp32
    total = torch.zeros(len(step.counts), device=runtime.device)
    for inputs in step.micro_batches:
        with contextlib.ExitStack() as context:
            if isinstance(loss_of, DistributedDataParallel) and inputs is not step.micro_batches[-1]:
                context.enter_context(loss_of.no_sync())  # gradients cross ranks once, with the last micro-batch
            with torch.autocast(runtime.device.type, dtype, enabled=dtype is not None):
                loss = loss_of(inputs) / step.counts  # N is the whole batch's, so the micro-batches add up to its mean
            optimizer.backward(loss.sum() * runtime.ranks)  # DDP averages over ranks, where we want the sum
        total += loss.detach()
    norm = optimizer.gradient_norm()
    clip = (norm / MAX_GRADIENT_NORM).clamp(min=1.0)  # what clip_grad_norm_ would divide the gradients by
    optimizer.step(lr, clip)  # fused AdamW does the dividing, which saves a pass over the gradients
    return total, norm


def optimizer_for(network: nn.Module, settings: Settings, runtime: Runtime) -> Optimizer:
    """AdamW, with no weight decay on biases and norms."""
    groups: list[dict[str, Any]] = [
        {"params": [weight for weight in network.parameters() if weight.ndim >= 2]},
        {"params": [weight for weight in network.parameters() if weight.ndim < 2], "weight_decay": 0.0},
    ]
    fused = runtime.device.type != "mps"
    adam = torch.optim.AdamW(groups, betas=ADAM_BETAS, eps=ADAM_EPSILON, weight_decay=WEIGHT_DECAY, fused=fused)
    if settings.recipe == "paper":
        return Optimizer(network, adam, runtime.precision)
    from extras import fast

    return fast.Muon(network, adam, runtime.precision, fast.tuning_for(settings))


def schedule(done: Progress, budget: Budget, decay_share: float = 1.0) -> float:
    """The share of the peak learning rate for the next step: a line up to 1, then a line down to 0.

    The fast recipe stays at 1 until only `decay_share` of the run is left.
    """
    rising_by_steps = (done.step + 1) / WARM_UP_STEPS
    rising_by_share = budget.share(done.step + 1, done.seconds) / WARM_UP_SHARE
    rising = max(rising_by_steps, rising_by_share)

    spent = budget.share(done.step, done.seconds)
    peak_at = min(WARM_UP_SHARE, spent * WARM_UP_STEPS / max(done.step, 1))  # as a share of the run
    falling = (1 - spent) / min(1 - peak_at, decay_share)
    return min(1.0, rising, falling)


# The run.


def budget_of(settings: Settings, sequences: int) -> Budget:
    epoch_steps = (settings.epochs or math.inf) * sequences / settings.batch_size
    steps = math.ceil(min(settings.steps or math.inf, epoch_steps))
    return Budget(steps, settings.days * (settings.day_length or math.inf), settings.days)


def set_up(settings: Settings, corpus: data.Corpus, start: Start | None = None) -> Run:
    """The task, its sequences and its network. `start` is what --init or --continue-from names, if anything."""
    tokenizer = corpus.tokenizer
    stop_words = stop_words_for(settings)
    vocab = Vocabulary.from_texts(tokenizer.texts(), tokenizer.mask_id, stop_words)
    vocab = replace(vocab, counts=torch.tensor(corpus.counts()))
    task, inputs = task_for(settings, corpus, vocab)
    inputs[run_folder.CORPUS] = corpus.meta["fingerprint"]
    inputs["tokenizer"] = tokenizer.fingerprint()
    inputs["--stop-words"] = files.digest(sorted(stop_words))

    sequences = corpus.rows(task.length, settings.rows)
    if len(sequences) < settings.batch_size:
        advice = "too few for a step: lower --batch-size or --seq-len"
        raise UserError(f"the corpus has {len(sequences)} sequence(s), {advice}")
    held_out = corpus.rows(task.length, settings.rows, held_out=True)
    stride = math.ceil(len(held_out) * settings.seq_len / HELD_OUT_TOKENS)
    held_out_batch = task.batch(held_out, range(0, len(held_out), stride), Generator().manual_seed(0))

    torch.manual_seed(seed_of(settings.seed, "weights"))
    if start:
        network = start.network(task, settings, tokenizer)
    else:
        positions = max(Config.positions, settings.seq_len + Config.first_position)
        config = Config.of_size(settings.size, tokenizer.size, positions=positions, segments=task.segments)
        network = task.network(checkpoint.new_encoder(settings.arch, replace(config, dropout=settings.dropout)))
        if settings.recipe == "fast":
            from extras import first_weights

            first_weights.set_up(network, tokenizer)

    about = Checkpoint(
        weights={},
        arch=settings.arch,
        config=network.encoder.config,
        tokenizer=tokenizer.definition(),
        head=Head(kind=settings.objective),
        defaults=defaults_after(settings, network.encoder.config, sequences, start),
        settings=asdict(settings),
        code=code_of(settings),
        rehearsal=corpus.meta["sources"] == ["sample"],
    )
    run = Run(settings, task, network, sequences, held_out_batch, inputs, about, peak_lr=settings.lr)
    return start.continue_run(run) if start else run


def defaults_after(settings: Settings, config: Config, sequences: data.Rows, start: Start | None) -> Defaults:
    """The defaults that fine-tuning and --init will take from the run's checkpoints.

    A corpus of short documents never trains the later positions, so those do not count.
    """
    longest = sequences.longest()
    length = settings.seq_len if longest > 0.9 * settings.seq_len else longest
    run = (settings.arch, settings.objective, settings.recipe, settings.lr, length)
    return after_pretraining(config, *run, start.checkpoint.defaults if start else None)


@contextlib.contextmanager
def process_group(runtime: Runtime) -> Iterator[None]:
    """Join the other ranks, which torchrun has started. Tensors on the CPU go through gloo, and wait for no GPU."""
    if runtime.ranks > 1:
        dist.init_process_group("cpu:gloo,cuda:nccl" if runtime.device.type == "cuda" else "gloo")
        runtime.sum(torch.zeros(1))  # a barrier
    yield
    if runtime.ranks > 1:
        runtime.sum(torch.zeros(1))  # rank 0 may still be saving
        dist.destroy_process_group()


@torch.no_grad()
def evaluate(run: Run, runtime: Runtime, held_out: Batch) -> files.Record:
    """The loss and the accuracy on a held-out batch, whose corruption never changes."""
    run.network.eval()
    counts = torch.tensor(run.task.counts(held_out))
    tally = monitor.Tally(run.task.heads)
    for inputs in micro_batches(run, held_out, runtime):
        with runtime.autocast():
            sums, outputs = run.task.loss_sums(run.network, feed.deliver(inputs, runtime))
        tally.add((torch.stack(sums).cpu() / counts).sum(), outputs, len(inputs.ids))
    run.network.train()
    return tally.figures(runtime)


def pretrain(run: Run, folder: RunFolder, optimizer: Optimizer, runtime: Runtime) -> None:
    settings = run.settings
    budget = folder.budget
    done = folder.saved  # steps, tokens and seconds so far
    log = monitor.Monitor(folder, optimizer, runtime, run.task.heads)
    if settings.init and not done.step:
        log.write(done, evaluate(run, runtime, run.held_out))

    loss_of: nn.Module = Loss(run.network, run.task)
    build: Callable[[int, float], Step] = partial(build_step, run, runtime)
    if settings.compile and not budget.is_spent(done):
        from extras.compiling import compile_step

        loss_of, build = compile_step(loss_of, build, runtime)
    if runtime.ranks > 1:
        loss_of = DistributedDataParallel(loss_of, gradient_as_bucket_view=True)  # no device_ids: we move the inputs

    with (
        running_clock(runtime, done.seconds, settings.exit_after) as clock,  # it counts training time alone
        feed.steps(build, budget.steps_from(done, clock), runtime) as steps,  # build_step, called ahead
    ):
        while not budget.is_spent(done) and not clock.stop:
            with folder.saving_on_failure(optimizer, done):
                step = next(steps)
                lr = run.peak_lr * schedule(done, budget, optimizer.decay_share)
                torch.manual_seed(seed_of(settings.seed, "dropout", done.step, runtime.rank))
                loss, norm = train_step(loss_of, optimizer, step, lr, runtime)
            done = Progress(done.step + 1, step.epoch, done.tokens + step.tokens, clock.tick())

            held_out = {}
            if log.evaluation_due(done):
                with clock.paused():
                    held_out = evaluate(run, runtime, run.held_out)
            log.step(done, loss, lr, norm, held_out)
            if folder.save_due(done) or clock.stop:  # last.pt, and dayN.pt where a day has ended
                with clock.paused():
                    folder.save(optimizer, done, clock.stop, folder.trial_loss())
    log.close(done)


# Where a flag asks for more than the paper, these lead to extras/.


def is_the_papers(settings: Settings) -> bool:
    """Whether it is one objective of objectives.py that predicts classes or tokens, at a constant rate."""
    objective = OBJECTIVES.get(settings.objective)
    return bool(objective and len(objective.classes) != 1 and not settings.final_rate and not settings.loss_weights)


def objective_for(asked: Settings, typed: Flags) -> Objective:
    """The objective, which has the default learning rates. `typed` flags that do not go with it are refused."""
    if is_the_papers(asked):
        objective = OBJECTIVES[asked.objective]
    else:
        from extras import systems

        objective = systems.objective_for(asked, typed)
    cli.refuse_stray(Settings, typed, "--objective", [asked.objective])
    for name in ("final_rate", "rate"):
        if typed.get(name, 0) > objective.max_rate:
            raise UserError(f"{cli.flag(name)} is at most {objective.max_rate} for {asked.objective}")
    return objective


def task_for(settings: Settings, corpus: data.Corpus, vocab: Vocabulary) -> tuple[Task[Any, Any], identity.Inputs]:
    """The task, and the hashes of any files that only this task reads."""
    if is_the_papers(settings):
        return TokenTask(OBJECTIVES[settings.objective], corpus.tokenizer, vocab, settings.rate, settings.seq_len), {}
    from extras import systems

    return systems.task_for(settings, corpus, vocab)


def own_files(objective: str) -> list[Path]:
    """The user's files, if the objective is named as my.py:NAME."""
    if objective in OBJECTIVES:
        return []
    from extras.systems import parts

    return parts.files(objective)


def stop_words_for(settings: Settings) -> frozenset[str]:
    if settings.stop_words.lower() == "english":
        return STOP_WORDS
    from extras.own_text import read_stop_words

    return read_stop_words(settings.stop_words)


def starting_point(typed: Flags) -> Start | None:
    if not typed.keys() & {"init", "continue_from"}:
        return None
    from extras.continuing import Start

    return Start.of(typed, checkpoint.load)


# The command.

RESULT_FLAGS = cli.named(Settings, Role.RESULT)


def code_of(settings: Settings) -> identity.Code:
    return identity.pretraining_code(settings.recipe, own_files(settings.objective))


def resolve(typed: Flags, start: Start | None = None) -> Settings:
    """Today's defaults, unless the command goes on with a run that has begun. That keeps the settings it began with."""
    settings = with_defaults(typed, start)
    if "out" not in typed:  # after an edit to the method, the same command is a new run
        out = run_folder.folder_for(settings.out, code_of(settings), own_files(settings.objective))
        settings = replace(settings, out=out)
    return replace(settings, **run_folder.kept_settings(asdict(settings), typed, RESULT_FLAGS))


def folder_of(run: Run, runtime: Runtime) -> RunFolder:
    if run.settings.batch_size < runtime.ranks:
        raise UserError(f"--batch-size {run.settings.batch_size} leaves some of the {runtime.ranks} ranks no sequence")
    few = type(run.held_out)(*(field[: run_folder.TRIAL_SEQUENCES] for field in run.held_out))
    return RunFolder(
        about=run.about,
        result_flags=RESULT_FLAGS,
        inputs=run.inputs,
        own_files=own_files(run.settings.objective),
        sources=run.sequences.corpus.meta["sources"],
        network=run.network,
        budget=budget_of(run.settings, len(run.sequences)),
        runtime=runtime,
        trial_loss=lambda: evaluate(run, runtime.alone(), few)["val_loss"],
        max_loss=monitor.max_loss(run.task.heads, run.settings.loss_weights),
    )


def announce(run: Run, runtime: Runtime) -> None:
    objective = run.settings.objective
    count = len(run.sequences)
    numbers = range(0, count, math.ceil(count / monitor.SAMPLED_SEQUENCES))
    sample = run.task.batch(run.sequences, numbers, Generator().manual_seed(0))
    monitor.note_lopsided_labels(objective, sample.labels, run.task.heads)
    parameters = sum(weight.numel() for weight in run.network.parameters())
    cli.say(f"{objective}, {parameters:,} parameters, {count:,} sequences, on {runtime.hardware()}")


def main(argv: Sequence[str] | None = None) -> None:
    typed = cli.parse(Settings, __doc__, argv)
    start = starting_point(typed)
    settings = resolve(typed, start)
    runtime = Runtime(settings.device, settings.precision)
    if settings.data == "sample":
        cli.say("A rehearsal on a built-in sample. For the paper's corpus (18 GB): python data.py wikibooks")
    corpus = data.sample(Path(settings.out, "sample")) if settings.data == "sample" else data.Corpus(settings.data)
    run = set_up(settings, corpus, start)  # before the ranks meet, so that none can time out
    runtime.tune(run.network.encoder.config)
    folder = folder_of(run, runtime)
    announce(run, runtime)

    with folder.locked(), process_group(runtime):
        optimizer = optimizer_for(run.network.to(runtime.device), settings, runtime)
        folder.resume(optimizer, typed)
        if start:
            start.begin(run, optimizer, is_new=not folder.saved.step)
        del start  # it holds a second copy of the weights
        pretrain(run, folder, optimizer, runtime)


if __name__ == "__main__":
    cli.run(main, memory_advice="lower --micro-batch-size, which does not change the result", module="train")
