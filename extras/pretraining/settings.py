"""train.py's flags, and those that go beyond the paper."""

from dataclasses import dataclass
from functools import partial

import train
from extras.encoders import ENCODERS
from objectives import OBJECTIVES
from support import cli
from support.cli import Role
from support.run_folder import result_flags_of

OBJECTIVE_HELP = (
    f"{', '.join(OBJECTIVES)}; from extras/, repeated, mlm_nsp, mlm_sop, mlm_whole_word, mlm_span, "
    "electra, bart, distill; your own, as my.py:NAME; or a sum, as mlm+shuffle"
)
SHORT_HELP = (
    "so many first steps, within 70% of the run, have sequences of 64 tokens "
    "(default: 1,000 with --recipe fast from fresh weights, unless you give --seq-len or --batch-size; else 0)"
)
CORRUPTIONS = ("permute", "rotate", "infill", "delete", "mask")  # BART's, in the order in which they are applied

arch_name = cli.checked(str, ENCODERS.get, "bert, modern, modernbert, convbert or electra")
beyond = partial(cli.option, group="beyond the paper")


@dataclass(frozen=True)
class Settings(train.Settings):
    """A run of train.py alone has these defaults in effect, so support/upgrade.py lists them too."""

    objective: str = train.paper("shuffle_random", f"{OBJECTIVE_HELP} (default: shuffle_random, or that of --init)")
    stop_words: str = train.shorter(
        "english", "for token_type and stop_word: a file, or an NLTK language", str, Role.INPUT
    )

    recipe: str = beyond(
        "paper", "fast learns far more in a short run; it changes the defaults above", ["paper", "fast"]
    )
    arch: str = beyond("bert", "the encoder: bert, modern, modernbert, convbert or electra", arch_name)
    init: str | None = beyond(None, "start from a checkpoint, or a Hugging Face folder or id", cli.path, Role.INPUT)
    continue_from: str | None = beyond(None, "extend this checkpoint's run by the budget given", cli.path, Role.INPUT)
    final_rate: float | None = beyond(None, "the corruption rate moves from --rate to this over the run", cli.fraction)
    short_steps: int = beyond(0, SHORT_HELP, cli.at_least(0))
    loss_weights: tuple[float, ...] = beyond((), "one for each part of a sum (default: 1)", cli.positive, nargs="+")
    teacher: str | None = beyond(
        None, "a masked LM's checkpoint, folder or Hub id", cli.path, Role.INPUT, only_for="distill"
    )
    temperature: float = beyond(2.0, "softens the teacher's probabilities", cli.positive, only_for="distill")
    corruptions: tuple[str, ...] = beyond(
        ("permute", "infill"), "what is done to the text", CORRUPTIONS, only_for="bart", nargs="+"
    )

    compile: bool = train.machine(False, "compile the network and its loss, as CUDA graphs", bool, negatable=True)
    tensorboard: bool = train.output(False, "also write the log as TensorBoard events", bool)


RESULT_FLAGS = result_flags_of(Settings)
