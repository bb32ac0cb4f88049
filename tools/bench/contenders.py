"""Our training steps and transformers', on the same made-up sequences."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import data
import finetune
import train
from extras.objectives import new_system
from extras.objectives.base import System
from extras.pretraining.compiling import Compiled, compile_step
from extras.pretraining.settings import Settings
from extras.pretraining.steps import Loss, Terms
from model import Config, Encoder, SequenceClassifier, true_positions
from objectives import IGNORE, Vocabulary
from support import feed
from support.cli import UserError
from support.optimizer import Optimizer
from support.runtime import Runtime, keep_freed_memory
from support.tokenizer import Tokenizer
from tools.bench.race import Steps

if TYPE_CHECKING:
    from transformers import PreTrainedModel

VOCAB_SIZE = 50_265  # RoBERTa's
PAD = 1
TOKENIZER = cast(Tokenizer, SimpleNamespace(pad_id=PAD))
LENGTH = 512
LR = 5e-5
BATCHES = 4  # in a set of sequences, which has as many lengths, so that grouping by length leaves no padding at all


def random_sequences(batch_size: int, fill: float, seed: int = 0) -> Tensor:
    """A set, shortest first. Its lengths average `fill` of 512, and are new for each seed, as a corpus's are."""
    rng = torch.Generator().manual_seed(seed)
    spread = 2 * (torch.arange(BATCHES) + torch.rand(BATCHES, generator=rng)) / BATCHES - 1  # within -1 and 1
    lengths = (LENGTH * (fill + (1 - fill) * spread)).round().long().repeat_interleave(batch_size)
    ids = torch.randint(4, VOCAB_SIZE - 1, (len(lengths), LENGTH), generator=rng)
    ids[:, 0] = 0
    ids[torch.arange(len(lengths)), lengths - 1] = 2
    return ids.masked_fill(torch.arange(LENGTH) >= lengths[:, None], PAD)


class MixedSequences:
    """In place of data.Rows: the sets one after another, each in a random order. So every step has a new shape."""

    def __init__(self, sets: Tensor) -> None:
        order = torch.rand(sets.shape[:2], generator=torch.Generator().manual_seed(0)).argsort(1)
        self.ids = sets.take_along_dim(order[..., None], 1).flatten(0, 1)
        self.corpus = SimpleNamespace(tokenizer=TOKENIZER)

    def __len__(self) -> int:
        return len(self.ids)

    def for_step(self, step: int, batch_size: int, seed: int) -> list[int]:
        return [number % len(self) for number in range(step * batch_size, (step + 1) * batch_size)]

    def batch(self, numbers: list[int]) -> np.ndarray:
        return self.ids[numbers].numpy()


def system_for(objective: str) -> System:
    texts = [None] * 4 + ["word"] * (VOCAB_SIZE - 5) + [None]
    vocab = Vocabulary.from_texts(texts, VOCAB_SIZE - 1)
    return new_system(Settings(objective), TOKENIZER, vocab)


# Ours, as the commands run it.


def our_pretraining(config: Config, objective: str, sets: Tensor, compiled: bool, runtime: Runtime) -> Steps:
    runtime.tune(config)
    system = system_for(objective)
    network = system.network(Encoder(config)).to(runtime.device)
    optimizer = Optimizer(network, train.adamw(network, runtime), runtime.precision)
    size = sets.size(1) // BATCHES
    settings = train.Settings(objective, batch_size=size, micro_batch_size=size)
    build = partial(train.build_step, settings, cast(data.Rows, MixedSequences(sets)), system.vocab, runtime)
    if not compiled:
        with feed.steps(build, zip(itertools.count()), runtime) as steps:
            yield from (train.train_step(network, optimizer, step, LR, runtime) for step in steps)
        return

    loss_of, build_static = compile_step(Loss(network, system), lambda step, progress: build(step), runtime)
    if not isinstance(loss_of, Compiled):
        raise UserError("there is no compiled step to time")
    with feed.steps(build_static, zip(itertools.count(), itertools.repeat(0.0)), runtime) as steps:
        yield from (train.train_step(loss_of, optimizer, step, LR, runtime, Terms()) for step in steps)


def our_fine_tuning(config: Config, batches: Sequence[list[finetune.Feature]], runtime: Runtime) -> Steps:
    runtime.tune(config)
    network = SequenceClassifier(Encoder(config), 2).to(runtime.device)
    optimizer = finetune.adamw(network, runtime)
    with feed.ahead(map(finetune.training_batch, itertools.cycle(batches)), runtime) as ready:
        for batch in ready:
            finetune.train_step(network, optimizer, finetune.Classes(), batch, LR, runtime)
            yield None


# Theirs: a plain loop around the stock class, with SDPA and fused AdamW, and none of the Trainer's overhead.


def papers_pretraining(config: Config, objective: str, sets: Tensor, compiled: bool, runtime: Runtime) -> Steps:
    """As in the paper's code: sequences padded to 512, and the head on every position."""
    system = system_for(objective)
    network = stock_pretrainer(config, system, runtime)
    step = their_step(network, partial(stock_loss, network), train.WEIGHT_DECAY, compiled, runtime)
    rng = torch.Generator()
    for sequences in sets[:, ::BATCHES]:
        corrupted, labels = system.corrupt(sequences, rng)
        yield step(corrupted, sequences != PAD, labels)


def experts_pretraining(config: Config, objective: str, sets: Tensor, compiled: bool, runtime: Runtime) -> Steps:
    """Our allocator setting, batches of one length that are ready beforehand, and MLM's head on the chosen only."""
    keep_freed_memory()
    system = system_for(objective)
    network = stock_pretrainer(config, system, runtime)

    def loss_of(corrupted: Tensor, labels: Tensor, chosen: Tensor) -> Tensor:
        if objective != "mlm":
            return network(input_ids=corrupted, labels=labels).loss
        states = network.roberta(input_ids=corrupted).last_hidden_state.flatten(0, 1)
        return F.cross_entropy(network.lm_head(states[chosen]), labels.flatten()[chosen])

    step = their_step(network, loss_of, train.WEIGHT_DECAY, compiled, runtime)
    batches = []
    for sequences in sets.flatten(0, 1).chunk(len(sets) * BATCHES):
        corrupted, labels = system.corrupt(sequences[:, sequences[0] != PAD], torch.Generator())
        batches.append((corrupted, labels, true_positions(labels != IGNORE)))
    for batch in batches:
        yield step(*batch)


def by_length(batches: Sequence[list[finetune.Feature]]) -> list[list[finetune.Feature]]:
    features = sorted(itertools.chain(*batches), key=lambda one: len(one.ids))
    size = len(batches[0])
    return [features[start : start + size] for start in range(0, len(features), size)]


def their_fine_tuning(config: Config, batches: Sequence[list[finetune.Feature]], way: str, runtime: Runtime) -> Steps:
    """`way` is padded (to 128), dynamic (to the longest) or expert (whose batches are grouped `by_length` too)."""
    if way == "expert":
        keep_freed_memory()
    network = stock_network("SequenceClassification", config, 2, runtime)
    step = their_step(network, partial(stock_loss, network), 0.0, False, runtime)
    for sequences in batches:
        longest = 128 if way == "padded" else max(len(one.ids) for one in sequences)
        ids = torch.tensor([list(one.ids) + [PAD] * (longest - len(one.ids)) for one in sequences])
        yield step(ids, ids != PAD, torch.tensor([one.target for one in sequences]))


def stock_pretrainer(config: Config, system: System, runtime: Runtime) -> "PreTrainedModel":
    classes = system.objective.classes
    return stock_network("TokenClassification" if classes else "MaskedLM", config, len(classes) or 2, runtime)


def stock_network(head: str, config: Config, labels: int, runtime: Runtime) -> "PreTrainedModel":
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
    return getattr(transformers, f"RobertaFor{head}")(theirs).to(runtime.device).train()


def stock_loss(network: nn.Module, ids: Tensor, mask: Tensor, labels: Tensor) -> Tensor:
    return network(input_ids=ids, attention_mask=mask, labels=labels).loss


def their_step(
    network: nn.Module, loss_of: Callable[..., Tensor], weight_decay: float, compiled: bool, runtime: Runtime
) -> Callable[..., Tensor]:
    if compiled:
        loss_of = torch.compile(loss_of)
    optimizer = torch.optim.AdamW(network.parameters(), LR, weight_decay=weight_decay, fused=True)
    scaler = torch.amp.GradScaler(runtime.device.type, enabled=runtime.precision == "fp16")

    def step(*batch: Tensor) -> Tensor:
        with runtime.autocast():
            loss = loss_of(*map(runtime.send, batch))
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        return loss.detach()

    return step
