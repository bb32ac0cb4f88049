"""Pretrain an encoder: torchrun --nproc_per_node 2 train.py --objective shuffle_random --size small

The recipe is the paper's (section 3 and Table 2). Read `train_step` first, then `pretrain`.

- A step's rows and their corruption depend on the seed and the step alone, and its dropout on those and the rank.
  So there is no random state to save, and a resumed run equals an unbroken one.
- Every rank corrupts the whole batch and takes its share, which gives it the loss's divisor with no communication.
  Other processes do that ahead of the step, so the time that an objective is given goes to its network.
- A run has a time limit and a step limit. The learning rate and the day files follow whichever is further along.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import torch
from torch import Generator, Tensor, nn

import data
from extras.bart import CORRUPTIONS
from extras.encoders import ENCODERS
from extras.muon import Muon
from extras.systems import OWN_FLAGS, SYSTEMS
from model import SIZES, Config, MaskedLM
from objectives import OBJECTIVES, Vocabulary
from support import checkpoint, cli, feed, pretrained
from support.checkpoint import Checkpoint
from support.cli import UserError, option
from support.devices import PRECISIONS, avoid_cudnn_attention, device_name, keep_freed_memory
from support.files import digest
from support.flash import flash_works
from support.optimizer import Optimizer
from support.padded import OwnLoss, accepting_packings
from support.pretraining.budget import Budget, Progress
from support.pretraining.compiling import compile_step
from support.pretraining.display import Display
from support.pretraining.monitor import Monitor
from support.pretraining.run import MicroBatch, Run, Step
from support.pretraining.run_folder import RunFolder
from support.pretraining.tally import Tally
from support.runtime import Clock, Runtime, seed_of
from support.stop_words import read_stop_words
from support.task import Task
from support.tokenizer import Tokenizer

__all__ = ["Settings", "main"]

# The paper's Table 2. Its peak learning rates stand in objectives.OBJECTIVES, and Adam's settings in Optimizer.
BATCH_SIZE = {"base": 32, "other": 64}
EPOCHS = {"small": 15, "other": 10}
WARM_UP_STEPS = 10_000
WEIGHT_DECAY = 0.01

WARM_UP_SHARE = 0.06  # ours: warm-up ends here in a run too short for the paper's
FAST_LR = 5e-3  # of --recipe fast at a width of 128; it falls in proportion as the width grows
EVALUATION_TOKENS = 2**17  # held-out rows x their length, at most
WIKIBOOKS = "corpora/wikibooks"
REHEARSAL = {"data": "sample", "day_length": 20.0, "seq_len": 128, "batch_size": 8, "log_every": 10}

size_name = cli.checked(str, lambda size: Config.of_size(size, 1), f"{', '.join(SIZES)} or L4-H256-A4 (A dividing H)")


@dataclass(frozen=True)
class Settings:
    """A default of 0 is filled in by `settle`."""

    objective: str = option("shuffle_random", "what the encoder learns to predict", [*OBJECTIVES, *SYSTEMS])
    size: str = option("small", f"{', '.join(SIZES)}, or layers, width and heads as in L4-H256-A4", size_name)
    data: str = option(WIKIBOOKS, "a corpus prepared by data.py, or sample for a rehearsal", cli.path)
    out: str = option("", "the run folder (default: runs/OBJECTIVE-SIZE-CORPUS-seedSEED)", cli.path)
    days: int = option(5, "the time limit in days, and the number of day files", cli.count)
    day_length: float | None = option(None, "how long a day is (default: 24h; no limit with --steps)", cli.duration)
    epochs: float | None = option(None, "the step limit in epochs (default: 15 for small, else 10)", cli.positive)
    steps: int | None = option(None, "the step limit; it lifts the default time and epoch limits", cli.count)
    exit_after: float | None = option(None, "save and leave this long after the launch, as in 23h", cli.duration)
    batch_size: int = option(0, "rows a step over all ranks (default: 32 for base, else 64)", cli.count)
    micro_batch_size: int = option(0, "rows a forward pass (default: 32 on a GPU, 4,096 tokens on a CPU)", cli.count)
    seq_len: int = option(512, "the most tokens in a row", cli.at_least(4))
    rows: str = option("doc", "rows stay within a document, or run on across documents", ["doc", "full"])
    lr: float = option(0, "the peak learning rate (default: the paper's for the objective and size)", cli.positive)
    dropout: float = option(0.1, "on hidden states and attention", cli.probability)
    rate: float | None = option(None, "of each corruption (default: the objective's)", cli.fraction)
    stop_words: str = option("english", "for token_type and stop_word: a file of words, or an NLTK language")
    seed: int = option(1, "of the weights, the order of rows, the corruption and dropout", cli.at_least(0))
    recipe: str = option("paper", "fast is Muon at a high rate, --arch modern and no dropout", ["paper", "fast"])
    arch: str = option("bert", "the kind of encoder", list(ENCODERS))
    init: str | None = option(None, "start from a checkpoint, or a Hugging Face folder or id", cli.path)
    teacher: str | None = option(None, "for distill: an MLM checkpoint, or a Hugging Face folder or id", cli.path)
    temperature: float = option(2.0, "for distill", cli.positive)
    corruptions: tuple[str, ...] = option(("permute", "infill"), "for bart", CORRUPTIONS, nargs="+")
    precision: str = option("auto", "auto is native bf16, else fp16 on a GPU and fp32 elsewhere", list(PRECISIONS))
    device: str = option("auto", "cpu, mps, cuda or cuda:N", device_name)
    compile: bool = option(False, "compile the network and its loss; on a GPU, as CUDA graphs", bool, negatable=True)
    log_every: int = option(100, "steps between training lines", cli.count)
    eval_every: int | None = option(None, "steps between evaluations (default: 5,000, and each day)", cli.count)
    save_every: float = option(15 * 60, "training seconds between saves, given as 30s, 10m or 24h", cli.duration)
    tensorboard: bool = option(False, "also write the log as TensorBoard events", bool)


def settle(given: dict[str, Any], init: Checkpoint | None) -> Settings:
    """The user's flags, laid over the paper's values or a rehearsal's."""
    if "data" not in given and not Path(WIKIBOOKS).exists():
        if given.keys() & {"days", "day_length", "epochs", "steps"}:
            raise UserError("a budget needs a corpus: give --data CORPUS or --data sample, or run data.py wikibooks")
        given = {**given, "data": "sample"}
    size = SIZES.get(asked := given.get("size", Settings.size), asked)
    if init:
        shape = "L{layers}-H{hidden}-A{heads}".format(**init["architecture"])
        if "size" in given and size != shape:
            raise UserError(f"--size {asked} differs from that of --init, {shape}: leave --size out")
        if given.get("arch", init["arch"]) != init["arch"]:
            raise UserError(f"--arch {given['arch']} differs from that of --init, {init['arch']}: leave --arch out")
        size, given = shape, {**given, "arch": init["arch"]}
    size = next((name for name, shape in SIZES.items() if shape == size), size)

    name = given.get("objective", Settings.objective)
    objective = OBJECTIVES.get(name) or SYSTEMS[name]
    if given.get("rate", 0) > objective.max_rate:
        raise UserError(f"--rate is at most {objective.max_rate} for {name}")
    for key in given.keys() & OWN_FLAGS.keys():
        if OWN_FLAGS[key] != name:
            raise UserError(f"{cli.flag(key)} goes with --objective {OWN_FLAGS[key]}")

    defaults: dict[str, Any] = {
        "day_length": 24 * 3600.0,
        "epochs": EPOCHS.get(size, EPOCHS["other"]),
        "batch_size": BATCH_SIZE.get(size, BATCH_SIZE["other"]),
        "lr": objective.lr_base if size == "base" else objective.lr,
        "arch": "bert",
        **(REHEARSAL if given.get("data") == "sample" else {}),
    }
    if given.get("recipe") == "fast":
        defaults |= {"arch": "modern", "dropout": 0.0, "lr": FAST_LR * 128 / max(128, Config.of_size(size, 1).hidden)}
    if "steps" in given:
        defaults |= {"epochs": None, "day_length": defaults["day_length"] if "days" in given else None}
    settings = Settings(**{**defaults, **given, "size": size})
    words = [name, size, Path(settings.data).resolve().name, f"seed{settings.seed}"]
    unusual = {"fast": settings.recipe == "fast", settings.arch: settings.arch != defaults["arch"], "init": bool(init)}
    words += [word for word, applies in unusual.items() if applies]
    return dataclasses.replace(settings, out=settings.out or f"runs/{'-'.join(words)}")


# One step.


def schedule(done: Progress, budget: Budget) -> float:
    """The share of the peak learning rate for the next step: a line up to 1, then a line down to 0."""
    spent = budget.share(done.step, done.seconds)
    rising = max((done.step + 1) / WARM_UP_STEPS, budget.share(done.step + 1, done.seconds) / WARM_UP_SHARE)
    peak_at = min(WARM_UP_SHARE, spent * WARM_UP_STEPS / max(done.step, 1))  # as a share of the run
    return min(1.0, rising, (1 - spent) / (1 - peak_at))


def build_step(run: Run, runtime: Runtime, step: int) -> Step:
    """Draw a step's rows and corrupt them."""
    settings = run.settings
    numbers = run.rows.for_step(step, settings.batch_size, settings.seed)
    rng = Generator().manual_seed(seed_of(settings.seed, "corruption", step))
    batch = run.task.batch(run.rows, numbers, rng)
    epoch = (step + 1) * settings.batch_size / len(run.rows)
    return Step(micro_batches(run, batch, runtime), int(batch.mask.sum()), epoch)


def micro_batches(run: Run, batch: Any, runtime: Runtime) -> list[MicroBatch]:
    """This rank's share of the rows. Dealing them out by length evens the ranks' work and keeps padding short."""
    lengths = batch.mask.sum(1)
    mine = lengths.argsort(descending=True, stable=True)[runtime.rank :: runtime.ranks]
    size = run.settings.micro_batch_size
    if not size:
        size = 32 if runtime.device.type == "cuda" else max(1, 4096 // run.settings.seq_len)
    count = math.ceil(len(mine) / size)
    counts = torch.tensor(run.task.counts(batch))
    parts = []
    for number in range(count):
        if run.settings.compile:  # dealt out again, so that they are alike and a few shapes hold them all
            rows = mine[number::count]
        else:
            rows = mine[number * size : (number + 1) * size]
        part = type(batch)(*(field[rows, : lengths[rows[0]]] for field in batch))
        parts.append(MicroBatch(run.task.pack(part, batch), counts, len(rows)))
    return parts


class Loss(nn.Module):
    """The network together with its loss. This is what DDP wraps and what --compile compiles."""

    def __init__(self, network: nn.Module, task: Task) -> None:
        super().__init__()
        self.network = network
        self.task = task

    def forward(self, part: MicroBatch) -> Tensor:
        """The micro-batch's share of the step's mean loss. The paper's objectives have one term."""
        sums, _ = self.task.loss_sums(self.network, part.inputs)
        return (torch.stack(sums) / part.counts).sum()  # the 1 / N of equations 1 and 2


def train_step(
    loss_of: nn.Module, optimizer: Optimizer, parts: Sequence[MicroBatch], lr: float, runtime: Runtime
) -> tuple[Tensor, Tensor]:
    """One update. Returns this rank's share of the mean loss, and the gradient's norm."""
    total = torch.zeros((), device=runtime.device)
    for part in parts:
        with runtime.accumulating(loss_of, is_last=part is parts[-1]):
            with runtime.autocast():
                loss = loss_of(part)
            optimizer.backward(loss * runtime.ranks)  # DDP averages over ranks, where we want the sum
        total += loss.detach()
    return total, optimizer.step(lr)


@torch.no_grad()
def evaluate(run: Run, runtime: Runtime) -> dict[str, Any]:
    """The loss on held-out rows, with the accuracy of each head and the recall of each class."""
    run.network.eval()
    total = torch.zeros(())
    rows = torch.zeros(())
    tallies = {head: Tally(len(classes)) for head, classes in run.task.heads.items()}
    for part in micro_batches(run, run.held_out, runtime):
        with runtime.autocast():
            sums, outputs = run.task.loss_sums(run.network, feed.deliver(part.inputs, runtime))
        total += (torch.stack(sums).cpu() / part.counts).sum()
        rows += part.rows
        for tally, (logits, labels) in zip(tallies.values(), outputs, strict=True):
            tally.add(logits, labels)
    run.network.train()
    line = {f"val_{head}{name}": x for head, tally in tallies.items() for name, x in tally.figures(runtime).items()}
    return line | {"val_loss": float(runtime.sum(total)), "val_rows": int(runtime.sum(rows))}


# The run.


def pretrain(run: Run, folder: RunFolder, runtime: Runtime, display: Display) -> None:
    settings = run.settings
    budget = run.budget
    network = run.network.to(runtime.device)
    optimizer = (Muon if settings.recipe == "fast" else Optimizer)(network, WEIGHT_DECAY, runtime.precision)
    done = folder.resume(optimizer)
    monitor = Monitor(folder, display, optimizer, runtime, done)

    loss_of: nn.Module = Loss(network, run.task)
    build: Callable[[int], Step] = functools.partial(build_step, run, runtime)
    if settings.compile and not budget.is_spent(done):
        loss_of, build = compile_step(loss_of, build, runtime)
    loss_of = runtime.parallel(loss_of)

    clock = Clock(runtime, done.seconds, settings.exit_after)
    with clock.catching_signals(), feed.steps(build, done.step, runtime) as batches:
        while not budget.is_spent(done) and not clock.stop:
            batch = next(batches)
            lr = settings.lr * schedule(done, budget)
            torch.manual_seed(seed_of(settings.seed, "dropout", done.step, runtime.rank))
            loss, norm = train_step(loss_of, optimizer, batch.parts, lr, runtime)
            done = done.after(batch, clock.tick())

            monitor.log(done, loss, lr, norm)
            if monitor.evaluation_due(done):
                with clock.paused():
                    monitor.log_held_out(done, evaluate(run, runtime))
            if folder.save_due(done) or clock.stop:
                with clock.paused():
                    folder.save(optimizer, done, clock.stop)
    monitor.close(done)


def task_of(settings: Settings, tokenizer: Tokenizer, teacher: Checkpoint | None = None) -> Task:
    vocab = Vocabulary.from_texts(tokenizer.texts(), tokenizer.mask_id, read_stop_words(settings.stop_words))
    if settings.objective in SYSTEMS:
        return SYSTEMS[settings.objective](tokenizer, vocab, settings, teacher)
    return Task(tokenizer, vocab, settings, objective=OBJECTIVES[settings.objective])


def network_of(settings: Settings, task: Task, tokenizer: Tokenizer, init: Checkpoint | None) -> nn.Module:
    """Fresh weights, or those of --init with its head if that fits the task."""
    torch.manual_seed(seed_of(settings.seed, "weights"))
    if not init:
        positions = max(Config.positions, settings.seq_len + Config.first_position)
        config = Config.of_size(settings.size, tokenizer.size, positions=positions, segments=task.segments)
        encoder = ENCODERS[settings.arch](dataclasses.replace(config, dropout=settings.dropout))
        return task.network(accepting_packings(encoder))
    if Tokenizer(init["tokenizer"]).fingerprint() != tokenizer.fingerprint():
        raise UserError(f"--init has another tokenizer than the corpus: prepare it with --tokenizer {settings.init}")
    if settings.seq_len > (limit := checkpoint.config_of(init).max_length):
        raise UserError(f"--init has {limit} positions: lower --seq-len to that")
    network = task.network(checkpoint.encoder_of(init, dropout=settings.dropout))
    if init["head"]["kind"] == settings.objective:
        checkpoint.load_weights(network, init["model"])
    elif isinstance(network, MaskedLM) and checkpoint.has_mlm_head(init):
        checkpoint.load_weights(network, network.state_dict() | init["model"])
    return network


def set_up(settings: Settings, corpus: data.Corpus, init: Checkpoint | None, runtime: Runtime) -> Run:
    """Check that the settings, the corpus and the ranks fit together, and build what the loop needs."""
    if settings.batch_size < runtime.ranks:
        raise UserError(f"--batch-size {settings.batch_size} leaves some of the {runtime.ranks} ranks without a row")
    teacher = pretrained.load(settings.teacher) if settings.teacher else None
    task = task_of(settings, corpus.tokenizer, teacher)
    if (length := settings.seq_len - task.added_tokens) < 4:
        raise UserError(f"--seq-len is at least {4 + task.added_tokens} for {settings.objective}")
    rows, held_out = (corpus.rows(length, settings.rows, held_out=flag) for flag in (False, True))
    if len(rows) < settings.batch_size:
        raise UserError(f"the corpus has {len(rows)} row(s), too few for a step: lower --batch-size or --seq-len")
    task.check(rows)
    stride = math.ceil(len(held_out) * settings.seq_len / EVALUATION_TOKENS)
    held_out_batch = task.batch(held_out, range(0, len(held_out), stride), Generator().manual_seed(0))

    network = network_of(settings, task, corpus.tokenizer, init)
    if type(task).loss is not Task.loss:
        task = cast(Task, OwnLoss(task, runtime))
    inputs = {
        "corpus (--data)": corpus.meta["fingerprint"],
        "tokenizer": corpus.tokenizer.fingerprint(),
        "--stop-words": digest(sorted(read_stop_words(settings.stop_words))),
        "--init": init and init["hash"],
        "--teacher": teacher and teacher["hash"],
    }
    record = {"settings": dataclasses.asdict(settings), "inputs": inputs, "hardware": runtime.hardware()}
    record |= {"corpus": corpus.meta["sources"], "rehearsal": corpus.meta["sources"] == ["sample"]}
    return Run(settings, task, network, rows, held_out_batch, record)


def main(argv: Sequence[str] | None = None) -> None:
    given = cli.parse(Settings, __doc__, argv)
    init = pretrained.load(given["init"]) if "init" in given else None
    settings = settle(given, init)
    runtime = Runtime(settings.device, settings.precision)
    keep_freed_memory()
    avoid_cudnn_attention()
    display = Display(shown=runtime.rank == 0)
    if settings.data == "sample":
        display.say("A rehearsal on a small built-in sample. For the real corpus, first run: python data.py wikibooks")

    corpus = data.sample(Path(settings.out, "sample")) if settings.data == "sample" else data.Corpus(settings.data)
    run = set_up(settings, corpus, init, runtime)  # slow work comes before the ranks meet, so none can time out
    del init
    runtime.flash = flash_works(run.network.encoder.config, runtime)
    parameters = sum(p.numel() for p in run.network.parameters())
    display.say(f"{settings.objective}, {parameters:,} parameters, {len(run.rows):,} rows, on {runtime.hardware()}")
    with contextlib.closing(RunFolder(run, runtime)) as folder, runtime.connected():
        pretrain(run, folder, runtime, display)


if __name__ == "__main__":
    cli.run(main, memory_advice="lower --micro-batch-size, which does not change the result")
