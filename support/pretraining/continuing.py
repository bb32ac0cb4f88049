"""--continue-from: a new run that takes over an earlier one's settings, weights, optimizer and place among the rows."""

from pathlib import Path
from typing import Any

from extras.systems import parts
from support.cli import UserError, flag
from support.files import digest
from support.weights import checkpoint
from support.weights.checkpoint import Checkpoint

LIMITS = ("day_length", "epochs", "steps")
KEPT = ("objective", "arch", "recipe", "seed", "seq_len", "rows")  # these decide the network, or the order of rows
OF_ONE_LAUNCH = ("out", "init", "continue_from", "exit_after", "device", "precision", "compile", "micro_batch_size")
NO_PART_OF_THE_RESULT = ("log_every", "eval_every", "save_every", "tensorboard", "data", "teacher", "stop_words")


def inherited(given: dict[str, Any], earlier: Checkpoint) -> dict[str, Any]:
    """The earlier run's settings, but for the limits if any is `given`."""
    if not earlier.pretraining:
        raise UserError(
            f"--continue-from needs a day file or the last.pt of a run; {given['continue_from']} is neither"
        )
    was: dict[str, Any] = {}
    for key, value in earlier.settings.items():
        was[key] = tuple(value) if isinstance(value, list) else value
    if parts.files(was["objective"]) and "objective" not in given:
        raise UserError(f"a checkpoint never runs a file by itself: add --objective {was['objective']}")
    for key in KEPT:
        if key in given and parts.title(str(given[key])) != parts.title(str(was[key])):
            raise UserError(
                f"--continue-from keeps {flag(key)} {was[key]}. To change it, start from these weights with --init"
            )

    dropped = list(OF_ONE_LAUNCH)
    if given.keys() & set(LIMITS):
        dropped += LIMITS
    settings = {key: value for key, value in was.items() if key not in dropped}
    if was.get("final_rate"):  # it goes on at the rate that it was moving to
        settings |= {"rate": was["final_rate"], "final_rate": None}
    return settings


def name_after(earlier: Checkpoint) -> str:
    return f"{Path(earlier.settings['out']).name}-continued"


def optimizer_state(path: Path) -> dict[str, Any] | None:
    """A day file has none, but the last.pt beside it has, if that is of the same step."""
    earlier = checkpoint.read(path)
    saved = earlier
    if not earlier.resume and path.with_name("last.pt").exists():
        saved = checkpoint.read(path.with_name("last.pt"))
    if not (saved.resume and saved.pretraining and earlier.pretraining):
        return None
    if saved.pretraining._replace(day=0) != earlier.pretraining._replace(day=0):
        return None
    return saved.resume.optimizer | {"skipped": 0}


def lineage(earlier: Checkpoint) -> str:
    """Equal for checkpoints of one day whose runs, and those that they continued, differ in their seed alone."""
    assert earlier.pretraining
    left_out = {"seed", "objective", *OF_ONE_LAUNCH, *NO_PART_OF_THE_RESULT}
    settings = {key: value for key, value in earlier.settings.items() if key not in left_out and value}
    return digest(settings, earlier.pretraining.day, earlier.pretraining.inputs.get("lineage"))
