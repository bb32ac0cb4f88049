"""What --objective can name beside objectives.OBJECTIVES, and the flags that go with those. Each is a base.System."""

from argparse import ArgumentTypeError
from dataclasses import replace

from data import Corpus
from extras import checkpoints
from extras.objectives import bart, distill, electra, pairs, parts, sums, words
from extras.objectives.base import PaperSystem, System
from extras.pretraining.settings import Settings
from objectives import OBJECTIVES, Objective, Vocabulary
from support import cli, identity
from support.checkpoint import Checkpoint
from support.cli import Flags, UserError, flag, note
from support.tokenizer import Tokenizer

SYSTEMS: dict[str, type[System]] = {
    "mlm_nsp": pairs.NextSentence,
    "mlm_sop": pairs.SentenceOrder,
    "mlm_whole_word": words.WholeWordMasking,
    "mlm_span": words.SpanMasking,
    "electra": electra.Electra,
    "bart": bart.Bart,
    "distill": distill.Distillation,
}
LEFT_BEHIND = {  # of the objectives that train a second network
    "bart": "only its encoder is fine-tuned, not its decoder",
    "electra": "only its discriminator is fine-tuned, not its generator",
}


def choices() -> str:
    return f"{', '.join([*OBJECTIVES, 'repeated', *SYSTEMS])}; your own, as my.py:NAME; or a sum, as mlm+repeated"


def objective_name(text: str) -> str:
    """The parser of --objective. It runs no file."""
    if text in OBJECTIVES or text in SYSTEMS:
        return text
    found = parts.split(text)
    for name, file in found:
        if name in SYSTEMS and not file:
            raise ArgumentTypeError(f"{name} has a network or a batch of its own, so it cannot be part of a sum")
        if [part.name for part in found].count(name) > 1:
            raise ArgumentTypeError(f"{text} has two parts named {name}")
    if not found or any(not file and name not in parts.built_in() for name, file in found):
        raise ArgumentTypeError(f"invalid choice: {text!r}; choose from {choices()}")
    return text


def members(objective: str) -> list[Objective]:
    """The parts of a sum, or the one objective."""
    if objective in SYSTEMS:
        return [SYSTEMS[objective].objective]
    return [parts.load(part) for part in parts.split(objective)]


def objective_for(settings: Settings, flags: Flags) -> Objective:
    """With the lowest learning rates and the lowest `max_rate` of its parts. It checks the command line's `flags`."""
    try:
        name = objective_name(settings.objective)
    except ArgumentTypeError as error:
        raise UserError(f"--objective: {error}") from None
    found = members(name)
    for key in ("final_rate", "rate"):
        if key in flags and not any(map(parts.takes_rate, found)):
            raise UserError(f"{flag(key)} does not go with {name}, which takes no rate")
    if settings.final_rate and not settings.rate:
        if any(parts.takes_rate(part) and parts.default_rate(part) is None for part in found):
            raise UserError(f"--final-rate needs --rate to start from, since {name} has no default rate")
    if settings.loss_weights and len(settings.loss_weights) != len(found):
        raise UserError(f"--loss-weights takes a number for each part of a sum, and {name} has {len(found)}")
    if settings.loss_weights and len(found) == 1:
        raise UserError("--loss-weights goes with a sum, such as --objective mlm+repeated")
    lowest = {key: min(getattr(part, key) for part in found) for key in ("lr_base", "lr", "max_rate")}
    cli.refuse_stray(Settings, flags, "--objective", [name])
    if flags.get("final_rate", 0) > lowest["max_rate"]:
        raise UserError(f"--final-rate is at most {lowest['max_rate']} for {name}")
    return replace(found[0], **lowest)


def new_system(
    settings: Settings, tokenizer: Tokenizer, vocab: Vocabulary, teacher: Checkpoint | None = None
) -> System:
    """For any --objective. One of objectives.py keeps the network that it has in train.py."""
    objective = OBJECTIVES.get(settings.objective)
    if objective is None or len(objective.classes) == 1:
        return SYSTEMS.get(settings.objective, sums.Sum)(settings, tokenizer, vocab, teacher)
    system = PaperSystem(settings, tokenizer, vocab)
    system.objective = objective
    system.default_rate = parts.default_rate(objective) or 0
    return system


def system_for(settings: Settings, corpus: Corpus, vocab: Vocabulary) -> tuple[System, identity.Inputs]:
    teacher = checkpoints.load(settings.teacher) if settings.teacher else None
    system = new_system(settings, corpus.tokenizer, vocab, teacher)
    if system.length < 4:
        raise UserError(f"--seq-len is at least {4 + settings.seq_len - system.length} for {settings.objective}")
    system.check(corpus.rows(system.length, settings.rows))
    return system, {"--teacher": teacher.hash} if teacher else {}


def note_what_is_fine_tuned(objective: str) -> None:
    if objective in LEFT_BEHIND:
        note(f"{objective}: {LEFT_BEHIND[objective]}")
