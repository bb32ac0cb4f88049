"""Pretrain an encoder: torchrun --nproc_per_node 2 train.py --objective shuffle_random --size small

The recipe is the paper's (section 3 and Table 2). Read `train_step` first, then `pretrain`.

- A step's rows and their corruption depend on the seed and the step alone, and its dropout on those and the rank.
  So there is no random state to save, and a resumed run equals an unbroken one.
- Every rank corrupts the whole batch and takes its share, which gives it the loss's divisor with no communication.
- A run has a time limit and a step limit. The learning rate and the day files follow whichever is further along.
"""

import contextlib
import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Generator, Tensor, nn

import data
from extras.bart import CORRUPTIONS
from extras.encoders import ENCODERS
from extras.muon import Muon
from extras.system import Outputs, System
from extras.systems import OWN_FLAGS, SYSTEMS
from model import SIZES, Config, Encoder, MaskedLM, TokenClassifier
from objectives import IGNORE, OBJECTIVES, Objective, Vocabulary, loss_sum
from support import checkpoint, cli, pretrained
from support.checkpoint import Checkpoint
from support.cli import UserError, option, show_duration
from support.files import digest
from support.optimizer import Optimizer
from support.progress import Display
from support.run_folder import RunFolder
from support.runtime import PRECISIONS, Clock, Runtime, device_name, keep_freed_memory, seed_of
from support.stop_words import read_stop_words
from support.tally import Tally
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
    compile: bool = option(False, "compile the layers with torch.compile", bool, negatable=True)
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


# The budget and the schedule.


@dataclass(frozen=True)
class Budget:
    steps: int
    seconds: float  # may be infinite
    days: int

    @classmethod
    def of(cls, settings: Settings, rows: int) -> "Budget":
        epoch_steps = (settings.epochs or math.inf) * rows / settings.batch_size
        steps = math.ceil(min(settings.steps or math.inf, epoch_steps))
        return cls(steps, settings.days * (settings.day_length or math.inf), settings.days)

    def progress(self, step: int, seconds: float) -> float:
        return min(1.0, max(step / self.steps, seconds / self.seconds))

    def days_done(self, step: int, seconds: float) -> int:
        by_time = self.days if seconds >= self.seconds else int(self.days * seconds / self.seconds)
        return max(self.days * step // self.steps, by_time)

    def forecast(self, step: int, seconds: float) -> str:
        needed = self.steps * seconds / step
        if needed <= self.seconds:
            return f"the step limit ({self.steps:,}) will end the run, after about {show_duration(needed)}"
        reached = self.seconds * step / seconds
        return f"the time limit ({show_duration(self.seconds)}) will end the run, at about step {reached:,.0f}"


def schedule(step: int, seconds: float, budget: Budget) -> float:
    """The share of the peak learning rate after `step` steps: a line up to 1, then a line down to 0."""
    progress = budget.progress(step, seconds)
    rising = max((step + 1) / WARM_UP_STEPS, budget.progress(step + 1, seconds) / WARM_UP_SHARE)
    peak_at = min(WARM_UP_SHARE, progress * WARM_UP_STEPS / max(step, 1))  # as a share of the run
    return min(1.0, rising, (1 - progress) / (1 - peak_at))


# One step.


class Batch(NamedTuple):
    """Corrupted rows, each field (B, T) and on the CPU."""

    ids: Tensor
    mask: Tensor
    labels: Tensor


@dataclass(frozen=True)
class Task:
    """One of the paper's objectives, set up for a tokenizer. The systems in extras/ answer the same calls."""

    objective: Objective
    vocab: Vocabulary
    pad_id: int
    rate: float | None = None
    segments, added_tokens = 1, 0

    @property
    def heads(self) -> dict[str, tuple[str, ...]]:
        return {"": self.objective.classes}

    def network(self, encoder: Encoder) -> nn.Module:
        return TokenClassifier(encoder, self.objective.outputs) if self.objective.classes else MaskedLM(encoder)

    def batch(self, rows: data.Rows, numbers: Sequence[int], rng: Generator) -> Batch:
        return self.corrupt(torch.from_numpy(rows.batch(numbers)), rng)

    def corrupt(self, ids: Tensor, rng: Generator) -> Batch:
        rate = () if self.rate is None else (self.rate,)
        corrupted, labels = self.objective.corrupt(ids, self.vocab, rng, *rate)
        return Batch(corrupted, ids != self.pad_id, labels)

    def loss(self, network: nn.Module, part: Batch, whole: Batch, runtime: Runtime) -> tuple[Tensor, Outputs]:
        """The share of the `whole` batch's mean loss that falls on `part` of its rows, and what was predicted."""
        scored = part.labels != IGNORE
        logits, labels = network(runtime.send(part.ids), part.mask, scored=scored), runtime.send(part.labels[scored])
        n = max(1, int((whole.labels != IGNORE).sum()))  # the N of equations 1 and 2, over all ranks
        return loss_sum(logits, labels) / n, [(logits, labels)]


def micro_batches(batch: Batch, size: int, runtime: Runtime) -> list[Batch]:
    """This rank's share of the rows. Dealing them out by length evens the ranks' work and keeps padding short."""
    lengths = batch.mask.sum(1)
    mine = lengths.argsort(descending=True, stable=True)[runtime.rank :: runtime.ranks]
    groups = [rows for rows in mine.split(size) if len(rows)]
    return [type(batch)(*(field[rows, : lengths[rows[0]]] for field in batch)) for rows in groups]


def train_step(
    network: nn.Module, optimizer: Optimizer, task: Task | System, batch: Batch, lr: float, micro: int, runtime: Runtime
) -> tuple[Tensor, Tensor]:
    """One update, `micro` rows at a time. Returns this rank's part of the mean loss, and the gradient's norm."""
    parts, total = micro_batches(batch, micro, runtime), torch.zeros((), device=runtime.device)
    for part in parts:
        with runtime.accumulating(network, is_last=part is parts[-1]):
            with runtime.autocast():
                loss = task.loss(network, part, batch, runtime)[0]
            optimizer.backward(loss * runtime.ranks)  # DDP averages over ranks, where we want the sum
        total += loss.detach()
    return total, optimizer.step(lr)


@torch.no_grad()
def evaluate(network: nn.Module, task: Task | System, batch: Batch, micro: int, runtime: Runtime) -> dict[str, Any]:
    """The loss on held-out rows, with the accuracy of each head and the recall of each class."""
    network.eval()
    total, rows = torch.zeros(()), torch.zeros(())
    tallies = {head: Tally(len(classes)) for head, classes in task.heads.items()}
    for part in micro_batches(batch, micro, runtime):
        with runtime.autocast():
            loss, outputs = task.loss(network, part, batch, runtime)
        total, rows = total + loss.cpu(), rows + len(part.ids)
        for tally, (logits, labels) in zip(tallies.values(), outputs, strict=True):
            tally.add(logits, labels)
    network.train()
    line = {f"val_{head}{name}": x for head, tally in tallies.items() for name, x in tally.figures(runtime).items()}
    return line | {"val_loss": float(runtime.sum(total)), "val_rows": int(runtime.sum(rows))}


# The run.


@dataclass(frozen=True)
class Run:
    settings: Settings
    task: Task | System
    network: nn.Module
    rows: data.Rows
    held_out: Batch
    record: dict[str, Any]  # what config.json and every checkpoint say about the run


def pretrain(run: Run, folder: RunFolder, runtime: Runtime, display: Display) -> None:
    settings, task, network, rows = run.settings, run.task, run.network.to(runtime.device), run.rows
    optimizer = (Muon if settings.recipe == "fast" else Optimizer)(network, WEIGHT_DECAY, runtime.precision)
    step, tokens, seconds, day = folder.resume(run.record, network, optimizer)
    budget, clock = Budget.of(settings, len(rows)), Clock(runtime, seconds, settings.exit_after)
    micro = settings.micro_batch_size or (32 if runtime.device.type == "cuda" else max(1, 4096 // settings.seq_len))
    parallel = runtime.parallel(network)
    display.begin(folder.path, step, settings.tensorboard)

    first_step, logged_tokens, logged_at, saved_at = step, tokens, seconds, seconds
    with clock.catching_signals():
        while day < budget.days and not clock.stop:
            rng = Generator().manual_seed(seed_of(settings.seed, "corruption", step))
            batch = task.batch(rows, rows.for_step(step, settings.batch_size, settings.seed), rng)
            lr = settings.lr * schedule(step, seconds, budget)
            torch.manual_seed(seed_of(settings.seed, "dropout", step, runtime.rank))
            loss, grad_norm = train_step(parallel, optimizer, task, batch, lr, micro, runtime)
            step, tokens, seconds = step + 1, tokens + int(batch.mask.sum()), clock.tick()

            # Log and evaluate.
            epoch, new_days = (
                step * settings.batch_size / len(rows),
                range(day + 1, budget.days_done(step, seconds) + 1),
            )
            state = {"step": step, "epoch": epoch, "tokens": tokens, "seconds": seconds}
            finished, line = budget.days in new_days, dict[str, Any]()
            if finished or step % settings.log_every == 0:
                speed = (tokens - logged_tokens) / max(seconds - logged_at, 1e-9)
                line |= {"loss": float(runtime.sum(loss)), "lr": lr, "grad_norm": float(grad_norm)}
                line |= {"tokens_per_second": speed, "skipped_steps": int(optimizer.skipped)}
                logged_tokens, logged_at = tokens, seconds
                optimizer.check()
            if finished or step % (settings.eval_every or 5000) == 0 or (new_days and not settings.eval_every):
                with clock.paused():
                    line |= evaluate(network, task, run.held_out, micro, runtime)
            if line:
                folder.log(state | line)
            display.update(step, budget.progress(step, seconds), seconds, line)
            if step == first_step + 10 and not finished:
                display.say(budget.forecast(step, seconds))

            # Save. Weights that give non-finite gradients replace no checkpoint.
            leaving, due = finished or clock.stop, new_days or seconds - saved_at >= settings.save_every
            if leaving:
                optimizer.check(limit=2)
            if leaving or (due and not optimizer.bad):
                day, saved_at = day + len(new_days), seconds
                with clock.paused():
                    if folder.writes:
                        folder.save(snapshot(run, day=day, **state), optimizer.state_dict(), new_days)

    display.close()
    if day == budget.days:
        display.say(f"complete after {step:,} steps and {show_duration(seconds)}: {folder.path / f'day{day}.pt'}")
    else:
        display.say(f"stopped and saved at step {step:,}; the same command resumes")


def snapshot(run: Run, **state: Any) -> Checkpoint:
    head = {"kind": run.settings.objective}
    return checkpoint.contents(run.network, run.rows.corpus.tokenizer.definition(), head, **run.record, **state)


def compile_layers(network: Any) -> None:
    """In place, so that no weight is renamed, and for any number of rows and tokens."""
    for layer in network.encoder.layers:
        layer.compile(dynamic=True)


def task_of(settings: Settings, tokenizer: Tokenizer, teacher: Checkpoint | None = None) -> Task | System:
    vocab = Vocabulary.from_texts(tokenizer.texts(), tokenizer.mask_id, read_stop_words(settings.stop_words))
    if settings.objective in SYSTEMS:
        return SYSTEMS[settings.objective](tokenizer, vocab, settings, teacher)
    return Task(OBJECTIVES[settings.objective], vocab, tokenizer.pad_id, settings.rate)


def network_of(settings: Settings, task: Task | System, tokenizer: Tokenizer, init: Checkpoint | None) -> nn.Module:
    """Fresh weights, or those of --init with its head if that fits the task."""
    torch.manual_seed(seed_of(settings.seed, "weights"))
    if not init:
        positions = max(Config.positions, settings.seq_len + Config.first_position)
        config = Config.of_size(settings.size, tokenizer.size, positions=positions, segments=task.segments)
        return task.network(ENCODERS[settings.arch](dataclasses.replace(config, dropout=settings.dropout)))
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
    if isinstance(task, System):
        task.check(rows)
    stride = math.ceil(len(held_out) * settings.seq_len / EVALUATION_TOKENS)
    held_out_batch = task.batch(held_out, range(0, len(held_out), stride), Generator().manual_seed(0))

    network = network_of(settings, task, corpus.tokenizer, init)
    if settings.compile:
        compile_layers(network)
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
    display = Display(shown=runtime.rank == 0)
    if settings.data == "sample":
        display.say("A rehearsal on a small built-in sample. For the real corpus, first run: python data.py wikibooks")

    corpus = data.sample(Path(settings.out, "sample")) if settings.data == "sample" else data.Corpus(settings.data)
    run = set_up(settings, corpus, init, runtime)  # slow work comes before the ranks meet, so none can time out
    del init
    parameters = sum(p.numel() for p in run.network.parameters())
    display.say(f"{settings.objective}, {parameters:,} parameters, {len(run.rows):,} rows, on {runtime.hardware()}")
    with contextlib.closing(RunFolder(Path(settings.out), runtime)) as folder, runtime.connected():
        pretrain(run, folder, runtime, display)


if __name__ == "__main__":
    cli.run(main, memory_advice="lower --micro-batch-size, which does not change the result")
