"""What --objective can name beside objectives.OBJECTIVES. Each is a support.seams.task.Task."""

from extras.systems.bart import Bart
from extras.systems.distill import Distillation
from extras.systems.electra import Electra
from extras.systems.pairs import NextSentence, SentenceOrder
from extras.systems.words import SpanMasking, WholeWordMasking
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
