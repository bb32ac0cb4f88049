"""Real processes that are forked with the large libraries already imported, which saves seconds on each."""

import multiprocessing
import multiprocessing.reduction
import os
import runpy
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["torch", "torch._dynamo", "torch.distributed.nn", "torch.distributed.run"])
FORK = multiprocessing.get_context("fork")  # for torchrun's workers, which must be its own children
TORCHRUNS_HANDLER = "torch.distributed.elastic.multiprocessing.subprocess_handler.subprocess_handler"


class Descriptor:
    """An open file, as an argument of a new process."""

    def __init__(self, number):
        self.number = number

    def __reduce__(self):
        return detached, (multiprocessing.reduction.DupFd(self.number),)


def detached(copy):
    return copy.detach()


def as_python(arguments, environment, folder, outputs, new_session):
    if new_session:
        os.setsid()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    for number, output in enumerate(outputs, 1):
        os.dup2(getattr(output, "number", output), number)
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):  # a launcher's handlers
        signal.signal(number, signal.SIG_DFL)
    first, *rest = arguments = [word for word in arguments if word != "-u"]
    if rest[:1] == ["torch.distributed.run"]:
        sys.modules[TORCHRUNS_HANDLER].Popen = lambda args, **options: Popen(args, context=FORK, **options)
    sys.argv = rest if first in ("-m", "-c") else arguments
    if first == "-m":
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    elif first == "-c":
        exec(rest[0], {"__name__": "__main__"})
    else:
        sys.path.insert(0, str(Path(first).resolve().parent))
        runpy.run_path(first, run_name="__main__")


class Popen:
    """As much of subprocess.Popen as the product and the tests use, for commands that start with Python."""

    def __init__(self, command, stdout=None, stderr=None, env=None, start_new_session=False, context=CONTEXT):
        assert command[0] == sys.executable
        with open(os.devnull, "w") as nowhere:
            files = [nowhere if file == subprocess.DEVNULL else file for file in (stdout, stderr)]
            outputs = [Descriptor(file.fileno() if file else number) for number, file in enumerate(files, 1)]
            arguments = (command[1:], dict(env or os.environ), os.getcwd(), outputs, start_new_session)
            self.process = context.Process(target=as_python, args=arguments)
            self.process.start()
        self.pid = self.process.pid
        self.kill = self.process.kill
        while start_new_session and self.poll() is None and os.getpgid(self.pid) != self.pid:
            self.process.join(0.001)

    def poll(self):
        return self.process.exitcode

    returncode = property(poll)

    def wait(self, timeout=200):
        self.process.join(timeout)
        assert self.returncode is not None, "it did not end"
        return self.returncode

    def send_signal(self, number):
        os.kill(self.pid, number)


def run_together(command, environments):
    """The command, once in each environment."""
    with tempfile.TemporaryDirectory() as folder:
        started = []
        for number, environment in enumerate(environments):
            paths = [Path(folder, f"{number}.{name}") for name in ("out", "err")]
            with paths[0].open("w") as out, paths[1].open("w") as err:
                started.append((Popen(command, out, err, environment), paths))
        try:
            return [
                subprocess.CompletedProcess(command, one.wait(), *map(Path.read_text, paths)) for one, paths in started
            ]
        finally:
            for one, _ in started:
                one.kill()
