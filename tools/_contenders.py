"""What tools.bench times: our training steps and transformers', each in a process of its own."""

import multiprocessing
import resource
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import finetune
import train
from model import Config, Encoder, SequenceClassifier
from objectives import OBJECTIVES, Vocabulary
from support.cli import UserError
from support.optimizer import Optimizer
from support.runtime import Runtime, keep_freed_memory

VOCAB_SIZE, PAD, LENGTH, LR = 50_265, 1, 512, 5e-5  # RoBERTa's ids and the paper's rows
Step = Callable[[Any], object]


def random_rows(count: int, fill: float) -> Tensor:
    """Rows whose lengths are spread evenly up to 512 and average `fill` of it."""
    lengths = (torch.linspace(2 * fill - 1, 1, count) * LENGTH).round().long()
    ids = torch.randint(4, VOCAB_SIZE - 1, (count, LENGTH), generator=torch.Generator().manual_seed(0))
    ids[:, 0], ids[torch.arange(count), lengths - 1] = 0, 2
    return ids.masked_fill(torch.arange(LENGTH) >= lengths[:, None], PAD)


def task_for(objective: str) -> train.Task:
    texts = [None] * 4 + ["word"] * (VOCAB_SIZE - 5) + [None]
    return train.Task(OBJECTIVES[objective], Vocabulary.from_texts(texts, VOCAB_SIZE - 1), PAD)


def our_pretraining(config: Config, runtime: Runtime, objective: str, compiled: bool) -> Step:
    keep_freed_memory()
    task, rng = task_for(objective), torch.Generator()
    network = task.network(Encoder(config)).to(runtime.device)
    if compiled:
        train.compile_layers(network)
    optimizer = Optimizer(network, train.WEIGHT_DECAY, runtime.precision)
    return lambda ids: train.train_step(network, optimizer, task, task.corrupt(ids, rng), LR, len(ids), runtime)


def our_fine_tuning(config: Config, runtime: Runtime) -> Step:
    keep_freed_memory()
    network = SequenceClassifier(Encoder(config), 2).to(runtime.device)
    optimizer = Optimizer(network, 0.0, runtime.precision)
    return lambda rows: finetune.train_step(network, optimizer, rows, LR, runtime)


def their_pretraining(config: Config, runtime: Runtime, objective: str, compiled: bool) -> Step:
    task, rng = task_for(objective), torch.Generator()
    head = "MaskedLM" if objective == "mlm" else "TokenClassification"
    step = their_step(head, config, runtime, len(task.objective.classes) or 2, train.WEIGHT_DECAY, compiled)
    return lambda ids: step(task.corrupt(ids, rng))


def their_fine_tuning(config: Config, runtime: Runtime, width: int | None) -> Step:
    step = their_step("SequenceClassification", config, runtime, 2, 0.0, compiled=False)

    def padded_step(rows: Sequence[finetune.Row]) -> None:
        longest = width or max(len(row.ids) for row in rows)
        ids = torch.stack([F.pad(torch.tensor(row.ids), (0, longest - len(row.ids)), value=PAD) for row in rows])
        step((ids, ids != PAD, torch.tensor([row.target for row in rows])))

    return padded_step


def their_step(head: str, config: Config, runtime: Runtime, labels: int, weight_decay: float, compiled: bool) -> Step:
    """A plain loop around the stock class, with SDPA and fused AdamW, and none of the Trainer's overhead."""
    import transformers

    theirs = transformers.RobertaConfig(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden,
        num_hidden_layers=config.layers,
        num_attention_heads=config.heads,
        intermediate_size=config.feed_forward,
        max_position_embeddings=config.positions,
        type_vocab_size=config.segments,
        hidden_dropout_prob=config.dropout,
        attention_probs_dropout_prob=config.dropout,
        num_labels=labels,
        attn_implementation="sdpa",
    )
    network = getattr(transformers, f"RobertaFor{head}")(theirs).to(runtime.device).train()
    if compiled:
        network.compile()
    optimizer = torch.optim.AdamW(network.parameters(), LR, weight_decay=weight_decay, fused=True)
    scaler = torch.amp.GradScaler(runtime.device.type, enabled=runtime.precision == "fp16")

    def step(batch: Sequence[Tensor]) -> None:
        ids, mask, targets = map(runtime.send, batch)
        with runtime.autocast():
            loss = network(input_ids=ids, attention_mask=mask, labels=targets).loss
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    return step


@dataclass(frozen=True)
class Work:
    build: Callable[[Config, Runtime], Step]
    config: Config
    device: str
    precision: str
    batches: Sequence[Any]  # the steps of one turn


def serve(work: Work, pipe: Connection) -> None:
    runtime = Runtime(work.device, work.precision)
    step = work.build(work.config, runtime)
    while pipe.recv():
        start = time.perf_counter()
        for batch in work.batches:
            step(batch)
        runtime.wait_for_device()
        pipe.send(time.perf_counter() - start)
    pipe.send(torch.cuda.max_memory_allocated() if runtime.device.type == "cuda" else peak_resident_bytes())


def peak_resident_bytes() -> int:
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    with open("/proc/self/status") as status:  # getrusage would include the parent's peak
        return 1024 * next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))


class Contender:
    def __init__(self, work: Work) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, far_end = context.Pipe()
        self.process = context.Process(target=serve, args=(work, far_end), daemon=True)
        self.process.start()
        far_end.close()

    def ask(self, another_turn: bool) -> float:
        try:
            self.pipe.send(another_turn)
            return self.pipe.recv()
        except (EOFError, ConnectionError):
            raise UserError("a contender died; if memory ran out, lower --batch-size") from None

    def turn(self) -> float:
        """The seconds that one turn takes."""
        return self.ask(True)

    def finish(self) -> float:
        """The peak memory in bytes."""
        peak = self.ask(False)
        self.process.join()
        return peak
