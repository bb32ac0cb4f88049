"""train.py's flags, and settling what they leave open."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from data import SEQUENCE_LENGTH
from extras.encoders import ENCODERS
from extras.systems import OWN_FLAGS, SYSTEMS, choices, members, objective_name, parts
from extras.systems.bart import CORRUPTIONS
from model import SIZES, Config
from objectives import OBJECTIVES
from support import cli
from support.cli import UserError, option
from support.devices import PRECISIONS, device_name
from support.files import read_json
from support.pretraining import continuing
from support.weights import pretrained
from support.weights.checkpoint import Checkpoint

WIKIBOOKS = "corpora/wikibooks"
REHEARSAL = {"day_length": 20.0, "seq_len": 128, "batch_size": 8, "log_every": 10}
FAST_LR = 5e-3  # of --recipe fast at a width of 128; it falls in proportion as the width grows
FAST_TINY_LENGTH = 64  # short rows give a CPU eight times the steps; rotary positions carry over to longer ones
IMPORTED_LR = 2e-5  # at most, for --init from a Hugging Face model
CONTINUED_SHARE = 0.2  # of the learning rate of a fast run, for going on from its weights

PaperSettings = Callable[[Any, str], dict[str, Any]]  # from an objective and a size

size_name = cli.checked(str, lambda size: Config.of_size(size, 1), f"{', '.join(SIZES)} or L4-H256-A4 (A dividing H)")


@dataclass(frozen=True)
class Settings:
    """A default of 0 is filled in by `settle`."""

    objective: str = option("shuffle_random", f"what the encoder learns to predict: {choices()}", objective_name)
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
    seq_len: int = option(SEQUENCE_LENGTH, "the most tokens in a row; 64 for a fast tiny run", cli.at_least(4))
    rows: str = option("doc", "rows stay within a document, or run on across documents", ["doc", "full"])
    lr: float = option(0, "the peak learning rate (default: the recipe's, or less with --init)", cli.positive)
    dropout: float = option(Config.dropout, "on hidden states and attention", cli.probability)
    rate: float | None = option(None, "of each corruption (default: the objective's)", cli.fraction)
    stop_words: str = option("english", "for token_type and stop_word: a file of words, or an NLTK language")
    seed: int = option(1, "of the weights, the order of rows, the corruption and dropout", cli.at_least(0))
    recipe: str = option("paper", "fast is Muon, a high rate, --arch modernbert, no dropout", ["paper", "fast"])
    arch: str = option("bert", "the kind of encoder", list(ENCODERS))
    init: str | None = option(None, "start from a checkpoint, or a Hugging Face folder or id", cli.path)
    teacher: str | None = option(None, "for distill: an MLM checkpoint, or a Hugging Face folder or id", cli.path)
    temperature: float = option(2.0, "for distill", cli.positive)
    corruptions: tuple[str, ...] = option(("permute", "infill"), "for bart", CORRUPTIONS, nargs="+")
    precision: str = option("auto", "auto is native bf16, else fp16 on a GPU and fp32 elsewhere", list(PRECISIONS))
    device: str = option("auto", "cpu, mps, cuda or cuda:N", device_name)
    compile: bool = option(False, "compile the network and its loss; on a GPU, as CUDA graphs", bool, negatable=True)
    log_every: int = option(100, "steps between training lines", cli.count)
    eval_every: int | None = option(None, "steps between evaluations (default: 5,000, and each day)", cli.count)
    save_every: float = option(15 * 60, "training seconds between saves, given as 30s, 10m or 24h", cli.duration)
    tensorboard: bool = option(False, "also write the log as TensorBoard events", bool)
    loss_weights: tuple[float, ...] = option((), "one for each part of a sum (default: 1)", cli.positive, nargs="+")
    final_rate: float | None = option(None, "the corruption rate moves from --rate to this over the run", cli.fraction)
    continue_from: str | None = option(None, "go on from a run's checkpoint, for the budget given here", cli.path)


def first_weights(given: dict[str, Any], load: Callable[[str], Checkpoint] = pretrained.load) -> Checkpoint | None:
    if "init" in given and "continue_from" in given:
        raise UserError("--init and --continue-from both name the first weights: give one")
    name = given.get("init") or given.get("continue_from")
    return load(name) if name else None


def settle(
    given: dict[str, Any],
    init: Checkpoint | None,
    paper_settings: PaperSettings,
    folder: Callable[[str], str] = "runs/{}".format,
) -> Settings:
    """The user's flags, laid over the paper's values, a rehearsal's or the fast recipe's.

    `init` is from `first_weights`. Without --out, `folder` makes the run's folder from its name.
    """
    typed = given
    if init and "continue_from" in given:
        given = {"out": folder(continuing.name_after(init))} | continuing.inherited(given, init) | given
    given = given | {"data": corpus_name(given), "size": size_of(given, init)}
    if init and given.setdefault("arch", init.arch) != init.arch:
        raise UserError(f"--arch {given['arch']} differs from that of the first weights, {init.arch}: leave --arch out")
    asked = Settings(**given)
    check_objective(asked, typed)

    by_member = [paper_settings(member, asked.size) for member in members(asked.objective)]
    defaults = min(by_member, key=lambda settings: settings["lr"])  # a sum takes its parts' lowest
    papers_lr = defaults["lr"]
    if asked.final_rate and asked.objective in OBJECTIVES:
        defaults["rate"] = parts.default_rate(OBJECTIVES[asked.objective])
    if asked.data == "sample":
        defaults |= REHEARSAL
    if asked.steps:
        defaults["epochs"] = None
        if "days" not in typed:
            defaults["day_length"] = None
    if asked.recipe == "fast":
        width = Config.of_size(asked.size, 1).hidden
        defaults |= {"arch": "modernbert", "dropout": 0.0, "lr": FAST_LR * 128 / max(128, width)}

    # A run that an earlier version began under its own defaults resumes under those.
    former = laid_over(defaults | {"arch": "modern" if asked.recipe == "fast" else "bert"}, given, folder)
    if has_begun(former):
        return former
    if init:
        defaults |= defaults_after(init, asked.recipe, papers_lr)
    elif (asked.recipe, asked.size, given.get("arch", "modernbert")) == ("fast", "tiny", "modernbert"):
        defaults.setdefault("seq_len", FAST_TINY_LENGTH)
    return laid_over(defaults, given, folder)


def check_objective(asked: Settings, typed: dict[str, Any]) -> None:
    """That the flags which were typed go with the objective."""
    name = asked.objective
    found = members(name)
    max_rate = min(member.max_rate for member in found)
    for key in sorted(typed.keys() & {"rate", "final_rate"}):
        if name not in SYSTEMS and not any(map(parts.takes_rate, found)):
            raise UserError(f"{cli.flag(key)} does not go with {name}, which takes no rate")
        if typed[key] > max_rate:
            raise UserError(f"{cli.flag(key)} is at most {max_rate} for {name}")
    if asked.final_rate and not asked.rate and name not in SYSTEMS:
        if any(parts.takes_rate(part) and parts.default_rate(part) is None for part in found):
            raise UserError(f"--final-rate needs --rate to start from, since {name} has no default rate")
    if asked.loss_weights and len(asked.loss_weights) != len(found):
        raise UserError(f"--loss-weights takes a number for each part of a sum, and {name} has {len(found)}")
    if asked.loss_weights and len(found) == 1:
        raise UserError("--loss-weights goes with a sum, such as --objective mlm+repeated")
    for key, owner in OWN_FLAGS.items():
        if key in typed and owner != name:
            raise UserError(f"{cli.flag(key)} goes with --objective {owner}")


def laid_over(defaults: dict[str, Any], given: dict[str, Any], folder: Callable[[str], str]) -> Settings:
    settings = Settings(**defaults | given)
    name = run_name(settings, usual_arch=Settings(**defaults).arch)
    return dataclasses.replace(settings, out=settings.out or folder(name))


def has_begun(settings: Settings) -> bool:
    config = Path(settings.out, "config.json")
    stored = read_json(config).get("settings") if config.is_file() else None
    if not isinstance(stored, dict):
        return False
    return all(stored.get(key) == getattr(settings, key) for key in ("arch", "lr", "dropout", "seq_len"))


def defaults_after(init: Checkpoint, recipe: str, papers_lr: float) -> dict[str, Any]:
    """A rate that suits fresh weights would wreck trained ones."""
    if not init.settings:  # published, and most often trained far longer and at a larger batch size
        dropout = 0.0 if recipe == "fast" else init.config.dropout
        return {"lr": min(papers_lr, IMPORTED_LR), "dropout": dropout}
    if recipe == init.settings.get("recipe") == "fast":
        was_fresh = not init.settings["init"]
        return {"lr": init.settings["lr"] * CONTINUED_SHARE if was_fresh else init.settings["lr"]}
    return {"lr": papers_lr}


def corpus_name(given: dict[str, Any]) -> str:
    if "data" in given or Path(WIKIBOOKS).exists():
        return given.get("data", WIKIBOOKS)
    if given.keys() & {"days", "day_length", "epochs", "steps"}:
        raise UserError("a budget needs a corpus: give --data CORPUS or --data sample, or run data.py wikibooks")
    return "sample"


def size_of(given: dict[str, Any], init: Checkpoint | None) -> str:
    """By its name, where the shape has one."""
    asked = given.get("size", Settings.size)
    shape = SIZES.get(asked, asked)
    if init:
        inits_shape = f"L{init.config.layers}-H{init.config.hidden}-A{init.config.heads}"
        if "size" in given and shape != inits_shape:
            raise UserError(f"--size {asked} differs from that of the first weights, {inits_shape}: leave --size out")
        shape = inits_shape
    return next((name for name in SIZES if SIZES[name] == shape), shape)


def run_name(settings: Settings, usual_arch: str) -> str:
    objective = parts.title(settings.objective).replace(".py:", ".")
    words = [objective, settings.size, Path(settings.data).resolve().name, f"seed{settings.seed}"]
    if settings.recipe == "fast":
        words.append("fast")
    if settings.arch != usual_arch:
        words.append(settings.arch)
    if settings.init:
        words.append("init")
    return "-".join(words)
