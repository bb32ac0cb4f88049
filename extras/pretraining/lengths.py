"""How the fast recipe fills a step: with as many tokens on any corpus, and with short sequences first.

A step of short sequences is quicker, and a model learns to match tokens far sooner where there are few to choose from.
The run ends at full length, so that fine-tuning can use long texts. BERT itself was trained so (Devlin et al. 2019).
"""

from pathlib import Path

from data import Corpus, Rows
from extras.pretraining.settings import Settings
from model import Config
from support.cli import Flags

SHORT_LENGTH = 64  # tokens
SHORT_SHARE = 0.7  # of the budget, at most
SHORT_STEPS = 1000  # and at most so many steps, since a long run gains more from long sequences
TINY_LENGTHS = {"modern": 256, "modernbert": 64}  # the full length at size tiny. Fine-tuning cuts its texts there too
NARROW = 256  # a hidden size. Up to that, a step has:
NARROW_STEP_TOKENS = 4096
MIN_BATCH_SIZE = 8  # so that each GPU of a machine gets a sequence, however long they are


def defaults(settings: Settings, flags: Flags, is_fresh: bool) -> Flags:
    """`settings` has the paper's shape of a step, unless the `flags` gave another. A rehearsal keeps its own."""
    if settings.data == "sample":
        return {}
    length = settings.seq_len
    if is_fresh and settings.size == "tiny" and "seq_len" not in flags:
        length = TINY_LENGTHS.get(settings.arch, length)
    has_schedule = is_fresh and length > SHORT_LENGTH and not flags.keys() & {"seq_len", "batch_size"}
    found = {"seq_len": length, "short_steps": SHORT_STEPS if has_schedule else 0}
    return found if "batch_size" in flags else found | {"batch_size": batch_size(settings, length)}


def batch_size(settings: Settings, length: int) -> int:
    """The sequences of up to `length` that fill a step. A wider model's holds what the paper's does with no padding."""
    is_narrow = Config.of_size(settings.size, 1).hidden <= NARROW
    tokens = NARROW_STEP_TOKENS if is_narrow else settings.batch_size * Settings.seq_len
    if not Path(settings.data, "meta.json").exists():  # a study is planned before its corpus is prepared
        return max(MIN_BATCH_SIZE, tokens // length)
    sequences = Corpus(settings.data).rows(length, settings.rows)
    fitting = min(int(tokens / sequences.lengths().mean()), len(sequences))
    return max(MIN_BATCH_SIZE, fitting)


def is_short(short_steps: int, step: int, progress: float) -> bool:
    return step < short_steps and progress < SHORT_SHARE


def of_step(settings: Settings, full: Rows, short: Rows | None, step: int, progress: float) -> tuple[Rows, int]:
    """The sequences that a step draws from, and how many. Short or not, they hold the same share of the corpus."""
    if short and is_short(settings.short_steps, step, progress):
        return short, round(settings.batch_size * len(short) / len(full))
    return full, settings.batch_size


def account(settings: Settings, full: Rows, short: Rows | None) -> str:
    steps = f"a step has {settings.batch_size:,} sequences of up to {settings.seq_len} tokens"
    if not short:
        return steps
    _, count = of_step(settings, full, short, step=0, progress=0.0)
    until = f"until step {settings.short_steps:,} or {SHORT_SHARE:.0%} of the run"
    return f"{steps}; {until}, it has {count:,} of up to {short.longest()}"
