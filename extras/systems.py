"""What --objective can name beside objectives.OBJECTIVES. Each is a support.task.Task."""

from extras.bart import Bart
from extras.distill import Distillation
from extras.electra import Electra
from extras.pairs import NextSentence, SentenceOrder
from extras.words import SpanMasking, WholeWordMasking
from support.task import Task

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
