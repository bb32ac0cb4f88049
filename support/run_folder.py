"""A pretraining run's folder: the lock, config.json, the log, the day files and last.pt. Only rank 0 writes."""

import contextlib
import json
import math
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import torch
from torch import nn

from model import Network
from objectives import OBJECTIVES, STOP_WORDS
from support import checkpoint, cli, defaults, files, identity, upgrade
from support.budget import Budget, Progress
from support.checkpoint import Checkpoint, Head, Pretraining, Resume
from support.cli import Flags, Role, UserError, note
from support.files import Record
from support.identity import Code, Identity
from support.optimizer import Diverged, Optimizer
from support.runtime import Runtime
from support.tokenizer import Tokenizer

FORMAT = 1
CORPUS = "corpus (--data)"  # among a run's inputs
DIVERGED_FILE = "diverged.txt"  # in the folder of a run whose last launch diverged, with the message
TRIAL_SEQUENCES = 8  # held-out ones, on which weights are tried before they are saved
MAX_LOSS = 1e4  # there; guessing costs about 10

Settings = TypeVar("Settings")  # train.Settings, or a subclass


# Which run a command means.


def title(objective: str) -> str:
    """Without folders, so that a run stays the same run wherever its file is: ideas/my.py:NAME is my.py:NAME."""
    return re.sub(r"(\w+\+)|(.+?\.py)(:\w+\+?)", lambda part: part[1] or Path(part[2]).name + part[3], objective)


def only(flags: Flags, names: Collection[str]) -> Flags:
    """Those of the flags that have these names, in the form in which they are compared."""
    return {name: title(value) if name == "objective" else value for name, value in flags.items() if name in names}


def read_config(folder: Path) -> Record:
    """Empty if the folder holds no run's config.json."""
    stored = files.read_json(folder / "config.json") if (folder / "config.json").is_file() else {}
    if not stored.keys() >= {"settings", "inputs", "code"}:
        return {}
    files.check_format(stored, FORMAT, folder / "config.json")
    return upgrade.run_config(stored)


def begun_run(folder: Path) -> Record:
    """Its config.json, or nothing if no run has left weights or scores there."""
    return read_config(folder) if (folder / "last.pt").exists() or any(folder.glob("day*")) else {}


def identity_of(settings: Flags, inputs: identity.Inputs, code: Code, result_flags: Collection[str]) -> Identity:
    """For resuming. A run goes on under a later version, so of its code only the edits count."""
    read = {name: hash for name, hash in inputs.items() if name != "lineage"}
    return Identity(only(settings, result_flags), read, identity.edits(code))


def result_flags_of(settings: type) -> list[str]:
    """Those beyond the paper count too, so that a run which had one never passes for a run without it."""
    return list(dict.fromkeys([*cli.named(settings, Role.RESULT), *upgrade.ADDED_RUN_RESULTS]))


def goes_on(config: Record, settings: Flags, flags: Collection[str], result_flags: Collection[str]) -> bool:
    """Whether a command has the same `flags` as the one that began a stored run.

    Where those are not known, it is enough that each of its flags agrees with the run's settings.
    """
    named = only(settings, set(flags).intersection(result_flags))
    agrees = named.items() <= only(config["settings"], result_flags).items()
    return agrees and (config["typed"] is None or config["typed"].keys() == named.keys())


def folder_for(
    settings: object, flags: Flags, inputs: identity.Inputs, own_files: Sequence[Path] = (), others: Sequence[Path] = ()
) -> Path:
    """Where the run goes, if its `settings` name the usual folder. A study may hold it among `others` too."""
    today = upgrade.run_settings(vars(settings))
    result_flags = result_flags_of(type(settings))
    now = identity_of(today, inputs, identity.pretraining_code(today["recipe"], own_files), result_flags)
    usual = Path(today["out"])
    name = re.compile(re.escape(usual.name) + "(-[0-9a-f]{6})*")
    named = sorted(folder for folder in usual.parent.glob("*") if name.fullmatch(folder.name))
    stored = {}
    for folder in [*named, *others]:
        if config := begun_run(folder):
            was = today if folder in named and goes_on(config, today, flags, result_flags) else config["settings"]
            stored[folder] = identity_of(was, config["inputs"], upgrade.code(config["code"], own_files), result_flags)
    folder = identity.place_for(now, stored, usual, today["allow_edits"])
    if folder != usual and folder not in stored:
        latest = max(stored.keys() & named, key=lambda one: one.stat().st_mtime)
        note(f"{other_work(latest, stored[latest], now)} This is a new run, in {folder}")
    return folder


def other_work(folder: Path, was: Identity, now: Identity) -> str:
    if identity.differences(identity.with_edits_of(now, was), now):
        return f"{folder} holds another run than this one, which has {', '.join(identity.differences(was, now))}."
    edited = cli.listed(identity.changed(was.code, now.code))
    return f"{folder} was trained before you edited {edited}. To go on with it anyway, add --allow-edits."


def settled(settings: Settings, flags: Flags, inputs: identity.Inputs, own_files: Sequence[Path] = ()) -> Settings:
    """With the run's folder. If the run has begun, also with the settings that it began with, for today's defaults."""
    if "out" not in flags:
        settings = type(settings)(**vars(settings) | {"out": str(folder_for(settings, flags, inputs, own_files))})
    today = upgrade.run_settings(vars(settings))
    result_flags = result_flags_of(type(settings))
    config = begun_run(Path(today["out"]))
    if not config or not goes_on(config, today, flags, result_flags):
        return settings
    was = only(config["settings"], result_flags)
    kept = {name: was[name] for name in identity.changed(was, only(today, result_flags))}
    # Only the command line leads beyond the paper, or runs a user's file. Without them, the folder refuses the run.
    is_beyond = not kept.keys() <= vars(settings).keys() or ("objective" in kept and was["objective"] not in OBJECTIVES)
    if not kept or is_beyond:
        return settings
    shown = cli.show_flags(kept)
    note(f"{today['out']} keeps the settings that it began with: {shown}. For today's defaults, change --out")
    return type(settings)(**vars(settings) | kept)


def accept_edits(folder: Path, code: Code, own_files: Sequence[Path], step: int) -> None:
    """For --allow-edits. From now on the run counts as one of this `code`, and its config.json keeps the earlier."""
    stored = files.read_json(folder / "config.json")
    was = upgrade.code(stored["code"], own_files)
    if edited := identity.changed(identity.edits(was), identity.edits(code)):
        earlier = [*stored.get("earlier_code", []), {"code": was, "until_step": step}]
        now = code | {"version": was["version"]}
        files.write_json(folder / "config.json", stored | {"code": now, "earlier_code": earlier})
        note(f"{folder} took {step:,} steps before you edited {cli.listed(edited)}, as its config.json now records")


# What a run records beside its weights.


def metadata_of(settings: object, network: Network, tokenizer: Tokenizer, corpus: Record, longest: int) -> Checkpoint:
    """Its checkpoints without their weights. `corpus` is a meta.json, and `longest` its longest sequence's length."""
    stored = upgrade.run_settings(vars(settings))
    config = network.encoder.config
    length = stored["seq_len"] if longest > 0.9 * stored["seq_len"] else longest  # later positions are never trained
    return Checkpoint(
        weights={},
        arch=stored["arch"],
        config=config,
        tokenizer=tokenizer.definition(),
        head=Head(kind=stored["objective"]),
        defaults=defaults.of_pretrained(config, length),
        settings=stored,
        code=identity.pretraining_code(stored["recipe"]),
        rehearsal=corpus["sources"] == ["sample"],
    )


def inputs_of(corpus: Record, tokenizer: Tokenizer, stop_words: Collection[str] = STOP_WORDS) -> identity.Inputs:
    words = files.digest(sorted(stop_words))
    return {CORPUS: corpus["fingerprint"], "tokenizer": tokenizer.fingerprint(), "--stop-words": words}


# The folder.


@dataclass
class RunFolder:
    metadata: Checkpoint  # what its checkpoints hold beside the network's weights
    result_flags: Collection[str]  # the settings that change its result
    inputs: identity.Inputs
    sources: list[str]  # of its corpus
    network: nn.Module
    budget: Budget
    runtime: Runtime
    trial_loss: Callable[[], float]  # on a few held-out sequences. It needs no other rank, as one may have died
    max_loss: float = MAX_LOSS  # above which the weights have diverged
    own_files: Sequence[Path] = ()  # of a user's objective
    saved: Progress = Progress()

    @property
    def settings(self) -> Flags:
        return self.metadata.settings

    @property
    def path(self) -> Path:
        return Path(self.settings["out"])

    @property
    def writes(self) -> bool:
        return self.runtime.rank == 0

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Around a launch. A divergence is left on record, since torchrun's exit status does not tell of it."""
        busy = f"{self.path} is in use by another run, or by the workers of a killed one: let it end, or change --out"
        files.make_folder(self.path)
        with files.lock(self.path / ".lock", busy) if self.writes else contextlib.nullcontext():
            (self.path / DIVERGED_FILE).unlink(missing_ok=True)
            try:
                yield
            except Diverged as error:
                files.write_text(self.path / DIVERGED_FILE, f"{error}\n")
                raise

    def read_last(self) -> Checkpoint | None:
        """The checkpoint to resume from, if the run has begun. That of other work is refused."""
        path = self.path / "last.pt"
        if not path.exists():
            return None
        last = checkpoint.read(path)
        if not (last.pretraining and last.resume):
            raise UserError(f"{path} holds weights only: start a new run from it with --continue-from or --init")
        last = replace(last, code=upgrade.code(last.code, self.own_files))
        accepted = upgrade.code(read_config(self.path).get("code", last.code), self.own_files)
        assert last.pretraining
        was = identity_of(last.settings, last.pretraining.inputs, accepted, self.result_flags)
        now = identity_of(self.settings, self.inputs, self.metadata.code, self.result_flags)
        if identity.differences(identity.with_edits_of(now, was) if self.settings["allow_edits"] else was, now):
            advice = f"For a new run, choose another --out. To extend that one, use --continue-from {path}"
            raise UserError(f"{other_work(self.path, was, now)} {advice}")
        return replace(last, config=self.metadata.config)  # with any settings that only its own encoder knows

    def resume(self, optimizer: Optimizer, flags: Flags) -> None:
        """Load what was last saved, if anything, into the network and `optimizer`."""
        if last := self.read_last():
            assert last.pretraining and last.resume
            checkpoint.load_weights(self.network, last.weights)
            optimizer.load_state_dict(last.resume.optimizer)
            reached = last.pretraining
            self.saved = Progress(reached.step, reached.epoch, reached.tokens, reached.seconds)
            if last.code["version"] != self.metadata.code["version"]:
                note("the steps so far were taken by another version of plainbert. To redo them, change --out")
        if self.runtime.sum(torch.tensor(self.saved.step)) != self.saved.step * self.runtime.ranks:
            raise UserError(f"the ranks see different checkpoints in {self.path}: --out must be on a shared disk")

        if self.writes:
            files.remove_drafts(self.path)
            if last:
                self.write_days(last)
            else:
                self.check_nothing_lost()
            if not (last and (self.path / "config.json").exists()):
                self.write_config(only(self.settings, flags.keys() & self.result_flags), last or self.metadata)
            accept_edits(self.path, self.metadata.code, self.own_files, self.saved.step)
            self.metadata = replace(self.metadata, earlier_code=read_config(self.path).get("earlier_code", []))
            with open(self.path / "log.jsonl", "ab") as log:  # steps after the checkpoint will be taken again
                log.truncate(min(log.tell(), last.resume.log_bytes) if last and last.resume else 0)

    def write_config(self, flags: Flags, latest: Checkpoint) -> None:
        config = {
            "format": FORMAT,
            "settings": self.settings,
            "typed": flags,
            "inputs": self.inputs,
            "hardware": self.runtime.hardware(),
            "corpus": self.sources,
            "rehearsal": self.metadata.rehearsal,
            "code": latest.code,
            "earlier_code": latest.earlier_code,
        }
        files.write_json(self.path / "config.json", config)

    def check_nothing_lost(self) -> None:
        if any(self.path.glob("day*.pt")):
            raise UserError(f"{self.path} has day files but no last.pt to resume from: choose another --out")
        has_our_names = (self.path / "config.json").exists() or (self.path / "log.jsonl").exists()
        if has_our_names and not read_config(self.path):
            raise UserError(f"{self.path} holds another program's config.json or log.jsonl: choose another --out")

    def log(self, line: Record) -> None:
        line = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in line.items()}
        with open(self.path / "log.jsonl", "a") as log:
            log.write(json.dumps(line) + "\n")

    def new_days(self, done: Progress) -> range:
        """Those that have ended since the last save."""
        return range(self.budget.days_done(self.saved) + 1, self.budget.days_done(done) + 1)

    def save_due(self, done: Progress) -> bool:
        return bool(self.new_days(done)) or done.seconds - self.saved.seconds >= self.settings["save_every"]

    @contextlib.contextmanager
    def saving_on_failure(self, optimizer: Optimizer, done: Progress) -> Iterator[None]:
        """Around a step. If it fails before its update, whatever the cause, the weights are as sound as before."""
        try:
            yield
        except (Exception, SystemExit):
            if done.step > self.saved.step and not optimizer.is_updating:
                loss = 0.0
                with contextlib.suppress(Exception):  # the fault may be in the loss itself
                    loss = self.trial_loss()
                self.save(optimizer, done, True, loss)
                cli.say(f"saved at step {done.step:,}; the same command resumes, with --allow-edits if you edit code")
            raise

    def save(self, optimizer: Optimizer, done: Progress, stopping: bool, trial_loss: float) -> None:
        """last.pt, and then the days that ended. A kill in between is mended from last.pt by the next launch.

        Weights that give non-finite gradients replace no checkpoint; a run that ends is allowed one such step.
        Nor do weights that the last step has ruined, which no gradient has shown yet.
        """
        if stopping or self.budget.is_spent(done):
            optimizer.check(limit=2)
        elif optimizer.bad:
            return
        if not trial_loss < self.max_loss:
            raise Diverged(f"the run has diverged by step {done.step:,}, which was not saved. Try a lower --lr")
        days = self.new_days(done)
        self.saved = done
        if not self.writes:
            return
        with files.synced(self.path / "log.jsonl", "ab") as log:
            resume = Resume(optimizer.state_dict(), log.tell(), list(days))
        reached = Pretraining(self.inputs, self.sources, self.runtime.hardware(), self.budget.days_done(done), *done)
        last = replace(self.metadata.with_weights_of(self.network), pretraining=reached, resume=resume)
        checkpoint.write(self.path / "last.pt", last)
        self.write_days(last)

    def write_days(self, last: Checkpoint) -> None:
        assert last.pretraining and last.resume
        for day in last.resume.days:
            path = self.path / f"day{day}.pt"
            if not path.exists():
                pretraining = last.pretraining._replace(day=day)
                checkpoint.write(path, replace(last, pretraining=pretraining, resume=None))


def read_log(folder: Path) -> list[Record]:
    return [json.loads(line) for line in (folder / "log.jsonl").read_text().splitlines(True) if line.endswith("\n")]
