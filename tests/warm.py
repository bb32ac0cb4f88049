"""Scripts run in processes that are forked with torch already imported, which saves seconds on each."""

import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["torch", "torch._dynamo"])


def as_main(command, environment, folder, outputs):
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    for descriptor, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), descriptor)
    sys.argv = command
    sys.path.insert(0, str(Path(command[0]).resolve().parent))
    runpy.run_path(command[0], run_name="__main__")


def run_together(command, environments):
    """The script and its arguments, once in each environment."""
    with tempfile.TemporaryDirectory() as folder:
        started = []
        for number, environment in enumerate(environments):
            outputs = [Path(folder, f"{number}.{name}") for name in ("out", "err")]
            process = CONTEXT.Process(target=as_main, args=(command, environment, os.getcwd(), outputs))
            process.start()
            started.append((process, outputs))
        done = []
        for process, outputs in started:
            process.join(200)
            process.kill()
            done.append(subprocess.CompletedProcess(command, process.exitcode, *map(Path.read_text, outputs)))
        return done
