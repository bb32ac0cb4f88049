"""Whole train.py commands that take turns. All but one are suspended, and rates come from their own logs."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from support.cli import UserError
from support.pretraining.run_folder import read_log

WARM_UP_STEPS = 10
TURN_STEPS = 15

# Run by `python -c`, with a checkout, a delay and train.py's flags. The delay is spent in Python, holding its lock.
SCRIPT = """
import dataclasses, sys, time
checkout, delay, *flags = sys.argv[1:]
sys.path.insert(0, checkout)
import objectives, train

plain = objectives.OBJECTIVES["shuffle_random"]

def slowed(*arguments):
    end = time.thread_time() + float(delay)
    while time.thread_time() < end:
        pass
    return plain.corrupt(*arguments)

objectives.OBJECTIVES["shuffle_random"] = dataclasses.replace(plain, corrupt=slowed)
train.main(flags)
"""


class Command:
    def __init__(self, process: subprocess.Popen[bytes], folder: Path) -> None:
        self.process = process
        self.folder = folder
        self.log: list[dict[str, float]] = []

    def take(self, steps: int) -> None:
        """Go on for at least so many steps."""
        goal = len(self.log) + steps
        os.killpg(self.process.pid, signal.SIGCONT)
        log = self.folder / "log.jsonl"
        while not log.exists() or log.read_bytes().count(b"\n") < goal:
            if self.process.poll() is not None:
                raise UserError("train.py ended before it was timed")
            time.sleep(0.1)
        os.killpg(self.process.pid, signal.SIGSTOP)
        self.log = read_log(self.folder)

    def turn(self) -> tuple[float, float]:
        """Tokens a second and seconds a step, without the step that was suspended."""
        before = len(self.log)
        self.take(1 + TURN_STEPS)
        first, last = self.log[before], self.log[-1]
        seconds = last["seconds"] - first["seconds"]
        return (last["tokens"] - first["tokens"]) / seconds, seconds / (last["step"] - first["step"])


@contextlib.contextmanager
def started(checkout: Path, flags: Sequence[str], threads: int, delay: float = 0.0) -> Iterator[Command]:
    """A warmed-up, suspended run of that checkout's train.py, with its corruption slowed by `delay` seconds."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-c", SCRIPT, str(checkout), str(delay), *flags]
        command += ["--steps", "1000000", "--log-every", "1", "--out", folder]
        environment = os.environ | {"OMP_NUM_THREADS": str(threads)}
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, env=environment, start_new_session=True)
        try:
            run = Command(process, Path(folder))
            run.take(WARM_UP_STEPS)
            yield run
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def rates_of(commands: dict[str, Command], rounds: int) -> dict[str, list[float]]:
    rates: dict[str, list[float]] = {name: [] for name in commands}
    for _ in range(rounds):
        for name, command in commands.items():
            rates[name].append(command.turn()[0])
    return rates
