"""A study's jobs as processes: one after another, or several side by side."""

import contextlib
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, NamedTuple

import torch

from support.cli import UserError, catching
from support.run_folder import DIVERGED_FILE


class Command(NamedTuple):
    script: str
    flags: list[str]
    ranks: int = 1
    final: Path | None = None  # the file that says the job is complete; a fine-tuning skips finished seeds by itself
    trial: Path | None = None  # the folder of a job that tries a learning rate, and so may well diverge

    @property
    def has_diverged(self) -> bool:
        return self.trial is not None and (self.trial / DIVERGED_FILE).exists()

    @property
    def is_complete(self) -> bool:
        return (self.final is not None and self.final.exists()) or self.has_diverged

    def words(self) -> list[str]:
        command = [sys.executable]
        if self.ranks > 1:
            command += ["-m", "torch.distributed.run", "--standalone", "--nproc_per_node", str(self.ranks)]
            command += ["--local_addr", "127.0.0.1"]  # or it dials the machine's own name, which may not resolve
        return [*command, self.script, *self.flags]


class Started(NamedTuple):
    title: str
    job: Command
    process: subprocess.Popen[bytes]
    output: IO[bytes] | None  # held back so that the lines of several jobs do not mix


def start(title: str, job: Command, slot: int, slots: int) -> Started:
    """With several slots, each has its share of the threads, and the GPUs are dealt out among them."""
    print(f"\n# {title}: {Path(job.script).name} {shlex.join(job.flags)}", flush=True)
    if slots == 1:
        return Started(title, job, subprocess.Popen(job.words()), None)
    if (gpus := torch.cuda.device_count()) > 1:
        job = job._replace(flags=["--device", f"cuda:{slot % gpus}", *job.flags])  # the user's --device comes later
    threads = str(max(1, torch.get_num_threads() // slots))
    environment = os.environ | dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS"], threads)
    output = tempfile.TemporaryFile()
    return Started(title, job, subprocess.Popen(job.words(), stdout=output, stderr=output, env=environment), output)


def finish(started: Started) -> bool:
    """Show what an ended job printed, and say whether it is complete."""
    if started.output:
        with started.output as output:
            output.seek(0)
            print(f"\n# {started.title} has ended\n{output.read().decode(errors='replace')}", end="", flush=True)
    return started.job.is_complete or (started.process.returncode == 0 and not started.job.final)


@contextlib.contextmanager
def ending_with(running: dict[int, Started]) -> Iterator[None]:
    """A second Ctrl-C is passed on too, and no job outlives the study."""
    try:
        yield
    finally:
        for started in running.values():
            started.process.send_signal(signal.SIGINT)
        for started in running.values():
            started.process.wait()


def execute(stage: str, jobs: Sequence[Command], slots: int = 1) -> None:
    """Run the jobs, `slots` at a time. A request to stop is passed on, so that they save first.

    After a failure no further job starts, but those under way finish.
    """
    waiting = [(f"{stage} {number} of {len(jobs)}", job) for number, job in enumerate(jobs, 1)]
    running: dict[int, Started] = {}
    stopped_in = None
    with catching(signal.SIGTERM, signal.SIGINT) as caught, ending_with(running):
        while running or (waiting and not stopped_in):
            free = [slot for slot in range(slots) if slot not in running]
            if caught:
                number = caught.pop()
                stopped_in = stopped_in or stage
                for started in running.values():
                    started.process.send_signal(number)
            elif free and waiting and not stopped_in:
                title, job = waiting.pop(0)
                if job.is_complete:
                    print(f"\n# {title}: skipped, since {job.trial or job.final} is there")
                else:
                    running[free[0]] = start(title, job, free[0], slots)
            else:
                time.sleep(0.05)
                for slot in [slot for slot, started in running.items() if started.process.poll() is not None]:
                    if not finish(ended := running.pop(slot)):
                        stopped_in = stopped_in or ended.title
    if stopped_in or caught:
        raise UserError(f"the study stopped in {stopped_in or stage}; the same command continues it")
