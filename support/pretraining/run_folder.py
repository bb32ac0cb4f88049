"""A pretraining run's folder: its lock, config.json, the log, the day files and last.pt. Only rank 0 writes."""

import json
import math
import os
from pathlib import Path
from typing import Any

import torch

from support import checkpoint
from support.checkpoint import Checkpoint
from support.cli import UserError, flag, note
from support.files import digest, lock, make_folder, read_json, remove_drafts, write_json
from support.optimizer import Optimizer
from support.pretraining.budget import Progress
from support.pretraining.run import Run
from support.runtime import Runtime

FORMAT = 1
# Settings that may change between the launches of one run. Files count by their content, under "inputs".
FREE = {"out", "exit_after", "micro_batch_size", "precision", "device", "compile", "tensorboard"}
FREE |= {"log_every", "eval_every", "save_every", "data", "init", "teacher", "stop_words"}
CODE = digest(*(Path(__file__).parents[2] / name for name in ("model.py", "objectives.py")))


class RunFolder:
    def __init__(self, run: Run, runtime: Runtime) -> None:
        self.run = run
        self.runtime = runtime
        self.path = path = Path(run.settings.out)
        self.writes = runtime.rank == 0
        self.saved = Progress()
        if self.writes:
            make_folder(path)
            busy = f"{path} is in use by another run, or by the workers of a killed one: let it end, or change --out"
            self.lock = lock(path / ".lock", busy)
            remove_drafts(path)

    def close(self) -> None:
        if self.writes:
            self.lock.close()

    def resume(self, optimizer: Optimizer) -> Progress:
        """Load what was last saved, if anything, into the run's network and `optimizer`."""
        if last := self.begin(self.run.record):
            checkpoint.load_weights(self.run.network, last["model"])
            optimizer.load_state_dict(last["resume"]["optimizer"])
            self.saved = Progress(*(last[name] for name in Progress._fields))
        return self.saved

    def begin(self, config: dict[str, Any]) -> Checkpoint | None:
        """Start the run that `config` describes, or return its last checkpoint if it has begun."""
        config = json.loads(json.dumps({"format": FORMAT, **config, "code": CODE}))
        last = checkpoint.read(self.path / "last.pt") if (self.path / "last.pt").exists() else None
        step = last["step"] if last else 0
        if self.runtime.sum(torch.tensor(step)) != step * self.runtime.ranks:
            raise UserError(f"the ranks see different checkpoints in {self.path}: --out must be on a shared disk")
        if last:
            check_same_run(self.path / "last.pt", last, config)
            if self.writes and last["code"] != CODE:
                note("model.py or objectives.py has changed since this run was saved; it resumes under the new code")
        if self.writes:
            self.check_nothing_lost(last)
            if not (last and (self.path / "config.json").exists()):
                write_json(self.path / "config.json", config)
            with open(self.path / "log.jsonl", "ab") as log:  # steps after the checkpoint will be taken again
                log.truncate(min(log.tell(), last["resume"]["log_bytes"] if last else 0))
            if last:
                self.write_days(last)
        return last

    def check_nothing_lost(self, last: Checkpoint | None) -> None:
        if last:
            return
        if any(self.path.glob("day*.pt")):
            raise UserError(f"{self.path} has day files but no last.pt to resume from: choose another --out")
        config, log = self.path / "config.json", self.path / "log.jsonl"
        if "inputs" not in read_json(config) if config.exists() else log.exists():
            raise UserError(f"{self.path} holds another program's config.json or log.jsonl: choose another --out")

    def log(self, line: dict[str, Any]) -> None:
        if self.writes:
            line = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in line.items()}
            with open(self.path / "log.jsonl", "a") as log:
                log.write(json.dumps(line) + "\n")

    def new_days(self, done: Progress) -> range:
        """Those that have ended since the last save."""
        return range(self.run.budget.days_done(self.saved) + 1, self.run.budget.days_done(done) + 1)

    def save_due(self, done: Progress) -> bool:
        return bool(self.new_days(done)) or done.seconds - self.saved.seconds >= self.run.settings.save_every

    def save(self, optimizer: Optimizer, done: Progress, stopping: bool) -> None:
        """last.pt, and then the days that ended. A kill in between is mended from last.pt by the next launch.

        Weights that give non-finite gradients replace no checkpoint; a run that ends is allowed one such step.
        """
        if stopping or self.run.budget.is_spent(done):
            optimizer.check(limit=2)
        elif optimizer.bad:
            return
        days = self.new_days(done)
        self.saved = done
        if not self.writes:
            return
        with open(self.path / "log.jsonl", "ab") as log:
            os.fsync(log.fileno())
            resume = {"optimizer": optimizer.state_dict(), "log_bytes": log.tell(), "days": list(days)}
        last = self.run.snapshot(day=self.run.budget.days_done(done), **done._asdict())
        last |= {"code": CODE, "resume": resume}
        checkpoint.write(self.path / "last.pt", last)
        self.write_days(last)

    def write_days(self, last: Checkpoint) -> None:
        weights = {key: value for key, value in last.items() if key != "resume"}
        for day in last["resume"]["days"]:
            if not (self.path / f"day{day}.pt").exists():
                checkpoint.write(self.path / f"day{day}.pt", {**weights, "day": day})


def check_same_run(path: Path, last: Checkpoint, config: dict[str, Any]) -> None:
    if "resume" not in last:
        raise UserError(f"{path} holds weights only: start a new run from it with --init")
    was, now = json.loads(json.dumps([last["settings"], config["settings"]]))  # tuples become lists on both sides
    changes = [f"{flag(key)} {now[key]} (was {was[key]})" for key in was if key not in FREE and was[key] != now[key]]
    changes += [f"another {name}" for name, value in last["inputs"].items() if config["inputs"][name] != value]
    if changes:
        raise UserError(
            f"{path.parent} holds a run with other settings: {', '.join(changes)}. "
            "Repeat its command to resume, or choose another --out (--init starts from its weights)"
        )


def read_log(folder: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (folder / "log.jsonl").read_text().splitlines(True) if line.endswith("\n")]
