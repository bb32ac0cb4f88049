"""A study's finished pretrainings: on what terms each was trained, and what sets it apart from the others."""

import math
import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from extras.finetuning.lr_search import SEARCH, read_search
from extras.objectives import parts
from extras.pretraining.settings import RESULT_FLAGS, Settings
from support import checkpoint, cli, upgrade
from support.budget import LIMITS
from support.cli import Flags, flag, show_duration, show_value
from support.files import Record, digest
from support.run_folder import CORPUS, read_config, read_log, title

OWN_FILE = "of --objective"  # ends the name of a user's file in a run's code
SPEED = ("micro_batch_size", "precision", "device", "compile")  # settings that change at most the rounding
TRAITS = [name for name in RESULT_FLAGS if name not in ("objective", "size", "seed", "days", *LIMITS)]
TRAITS += ["stop_words", "init", "teacher", *SPEED]
# A recipe has its own defaults, and an objective its own values of these.
OF_THE_OBJECTIVE = ["lr", "loss_weights", *cli.owners(Settings), *SPEED]


class Terms(NamedTuple):
    """What pretrainings must share to be ranked together."""

    budget: str
    hardware: str  # empty unless the budget is time
    corpus: str
    code: str  # empty for the study's latest version, unedited


class Run:
    def __init__(self, folder: Path, objectives: Sequence[str]) -> None:
        """`objectives` are those that the command line names. They may say where a user's file is now."""
        self.folder = folder
        self.config = read_config(folder)
        self.settings: Flags = self.config["settings"]
        self.title = title(self.settings["objective"])
        self.named_objective = next((one for one in objectives if title(one) == self.title), None)
        files = parts.files(self.named_objective or self.settings["objective"])
        self.own_files = files if all(map(Path.is_file, files)) else None  # None if they cannot be found
        self.code = upgrade.code(self.config["code"], self.own_files or ())
        self.log = read_log(folder) if (folder / "log.jsonl").exists() else []
        self.search = read_search(folder, self.settings["lr"])
        self.is_outdated = (folder / SEARCH).exists() and not self.search  # a later search chose another rate
        self.weights = folder / f"day{self.settings['days']}.pt"
        self.chain = chain_of(self.config)

        saved = [path for path in (self.weights, folder / "last.pt") if path.exists()]
        latest = checkpoint.read_tensors(saved[0], mapped=True) if saved else self.config
        self.is_under_way = latest.get("day", math.inf) < self.settings["days"]
        self.hardware = " and ".join(dict.fromkeys([self.config["hardware"], latest["hardware"]]))

        # What its first weights were: those of --init, or else fresh ones, which all runs of this shape draw alike.
        shape = "{size}, --arch {arch}, --recipe {recipe}".format_map(self.settings)
        self.fresh_start = f"{shape}, tokenizer {self.config['inputs']['tokenizer'][:6]}"
        self.start: str = self.chain[0]["inputs"].get("--init", self.fresh_start)

    @property
    def ended_by(self) -> str:
        if self.log[-1]["seconds"] >= seconds_of(self.settings):
            return "time"
        return "steps" if self.log[-1]["step"] == self.settings["steps"] else "epochs"

    @cached_property
    def traits(self) -> Flags:
        """The settings that make an arm, beside the objective and the size. None stands for no choice."""
        found = {name: self.settings[name] for name in TRAITS}
        found["device"] = found["device"].partition(":")[0]
        found["micro_batch_size"] = found["micro_batch_size"] or None
        found["lr"] = None if self.search else found["lr"]
        return {name: None if value == "auto" else value for name, value in found.items()}

    @cached_property
    def inputs_hash(self) -> str:
        """Of what it read beside its corpus, such as a user's objective, a teacher, or the run that it continues."""
        own = {name: hash for name, hash in self.code.items() if name.endswith(OWN_FILE)}
        return digest(self.config["inputs"] | own | dict.fromkeys([CORPUS, "tokenizer", "--continue-from"]))[:6]


def seconds_of(settings: Flags) -> float:
    return settings["days"] * (settings["day_length"] or math.inf)


def chain_of(config: Record) -> list[Record]:
    """The configs of the runs that it continues, as far as they are there, from the first; and then its own."""
    earlier = config["settings"]["continue_from"]
    earlier_config = read_config(Path(earlier).parent) if earlier else {}
    return [*chain_of(earlier_config), config] if earlier_config else [config]


def terms_of(run: Run, runs: Sequence[Run]) -> Terms:
    """A budget is told by the limits that ended a run, since each size has its own default for the epochs."""
    limits = (seconds_of(run.settings), run.settings["steps"])
    ended_by = {one.ended_by for one in runs if (seconds_of(one.settings), one.settings["steps"]) == limits}
    budget = " + ".join(show_budget(config["settings"], ended_by) for config in run.chain)
    if run.chain[0]["settings"]["continue_from"]:
        budget += " more"
    hardware = re.sub(r", \w+\d\d", "", run.hardware) if "time" in ended_by else ""  # the precision is a trait

    versions = [one.code["version"] for one in runs if one.traits["recipe"] == run.traits["recipe"]]
    latest = max(filter(str.isdecimal, versions), key=int, default="")
    code = [f"{name} {hash[:6]}" for name, hash in run.code.items() if hash != latest and not name.endswith(OWN_FILE)]
    return Terms(budget, hardware, f"corpus {run.config['inputs'][CORPUS][:6]}", ", ".join(code))


def show_budget(settings: Flags, ended_by: set[str]) -> str:
    limits = {
        "time": settings["day_length"] and show_duration(seconds_of(settings)),
        "steps": settings["steps"] and f"{settings['steps']:,} steps",
        "epochs": settings["epochs"] and f"{settings['epochs']:g} epochs",
    }
    return " or ".join(text for name, text in limits.items() if text and name in ended_by) or "an earlier run"


def name_of(run: Run, runs: Sequence[Run]) -> str:
    """The objective, and whatever else but the seed and the terms sets the run apart from the others of its size."""
    own = run.traits
    peers = [peer for peer in runs if peer.settings["size"] == run.settings["size"]]
    same_recipe = [peer for peer in peers if peer.traits["recipe"] == own["recipe"]]
    same_objective = [peer for peer in same_recipe if peer.title == run.title]
    among = {"recipe": peers} | dict.fromkeys(OF_THE_OBJECTIVE, same_objective)
    words = [run.title]
    for name, value in own.items():
        if (value or name == "dropout") and any(peer.traits[name] != value for peer in among.get(name, same_recipe)):
            words.append(flag(name) if value is True else f"{flag(name)} {show_value(value)}")
    if any(peer.traits == own and peer.inputs_hash != run.inputs_hash for peer in same_objective):
        words.append(f"inputs {run.inputs_hash}")
    return ", ".join(words)
