"""What --objective can name beside objectives.OBJECTIVES. Each is a support.seams.task.Task."""

from argparse import ArgumentTypeError
from typing import Any

from extras.systems import parts
from extras.systems.bart import Bart
from extras.systems.distill import Distillation
from extras.systems.electra import Electra
from extras.systems.pairs import NextSentence, SentenceOrder
from extras.systems.sums import Sum
from extras.systems.words import SpanMasking, WholeWordMasking
from objectives import OBJECTIVES
from support.seams.task import Task

SYSTEMS: dict[str, type[Task]] = {
    "mlm_nsp": NextSentence,
    "mlm_sop": SentenceOrder,
    "mlm_whole_word": WholeWordMasking,
    "mlm_span": SpanMasking,
    "electra": Electra,
    "bart": Bart,
    "distill": Distillation,
}
OWN_FLAGS = {"teacher": "distill", "temperature": "distill", "corruptions": "bart"}  # settings that one system reads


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


def task_type(objective: str, paper_task: type[Task]) -> type[Task]:
    return SYSTEMS.get(objective, paper_task if objective in OBJECTIVES else Sum)


def members(objective: str) -> list[Any]:
    """A system, or the parts of anything else. Each has `lr`, `lr_base` and `max_rate`."""
    if objective in SYSTEMS:
        return [SYSTEMS[objective]]
    return [OBJECTIVES[objective]] if objective in OBJECTIVES else [parts.load(part) for part in parts.split(objective)]
