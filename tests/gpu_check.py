"""make gpu-check: the GPU tests and the benchmark, within eight minutes and into one JSON file.

The file is written again after each stage. One that runs out of time is stopped, and keeps what it has finished.
Compiling is slow, so the stages that compile come last. This file is also the tests' plugin that records outcomes.
"""

import contextlib
import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
SECONDS = 460


def pytest_addoption(parser):
    parser.addoption("--outcomes", type=Path)


def pytest_configure(config):
    if not hasattr(config, "workerinput"):  # xdist's workers report to this process
        config.pluginmanager.register(Outcomes(config.option.outcomes))


class Outcomes:
    """Each test's name, with passed, skipped, or the message of its failure. They are written as they come."""

    def __init__(self, path):
        self.path = path
        self.found = {}

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            crash = getattr(report.longrepr, "reprcrash", None)
            outcome = f"failed: {crash.message}" if report.failed and crash else report.outcome
            self.found[report.nodeid.partition("::")[2]] = outcome
            self.path.with_suffix(".new").write_text(json.dumps(self.found))
            self.path.with_suffix(".new").replace(self.path)


def fitting_batch_size(memory):
    """A stage keeps all its contenders on the card: three at base, or six at small. 8 sequences fit in 16 GB."""
    return max(1, min(32, 8 * round(memory / 2**30) // 15))


def stages(batch_size):
    """A name, Python's arguments up to the file that they write, and the most seconds."""
    workers = "-n 4" if importlib.util.find_spec("xdist") else ""
    tests = f"-m pytest tests/test_gpu.py -p gpu_check {workers} -k".split()
    bench = f"-m tools.bench --device cuda --rounds 5 --batch-size {batch_size} --cases shuffle_random"
    return [
        ("tests", [*tests, "not cuda_graphs", "--outcomes"], 120),
        ("small", f"{bench} mlm --size small --json".split(), 80),
        ("base", f"{bench} --size base --json".split(), 60),
        ("tests of --compile", [*tests, "cuda_graphs", "--outcomes"], 150),
        ("small, compiled", f"{bench} --size small --compile --json".split(), SECONDS),
    ]


def run_stage(arguments, seconds):
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "output")
        environment = os.environ | {"HF_HUB_OFFLINE": "1"}
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))
        process = subprocess.Popen([sys.executable, *arguments, path], cwd=ROOT, env=environment, process_group=0)
        try:
            outcome = "failed" if process.wait(max(0, seconds)) else "passed"
        except subprocess.TimeoutExpired:
            outcome = "out of time"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        found = json.loads(path.read_text()) if path.exists() else None
        return {"outcome": outcome, "seconds": time.monotonic() - start, "found": found}


def check(path, stages, seconds):
    deadline = time.monotonic() + seconds
    report = {}
    for name, arguments, most in stages:
        report[name] = run_stage(arguments, min(most, deadline - time.monotonic()))
        path.write_text(json.dumps({"format": 1, "stages": report}, indent=1) + "\n")
    for name, stage in report.items():
        print(f"{name}: {stage['outcome']} ({stage['seconds']:.0f}s)")
    print(f"wrote {path}")
    return all(stage["outcome"] == "passed" for stage in report.values())


def main():
    needed = ("torch", "tokenizers", "tqdm", "transformers", "pytest", "hypothesis")
    if missing := [name for name in needed if not importlib.util.find_spec(name)]:
        sys.exit(
            f"error: {sys.executable} lacks {', '.join(missing)}: run make test-setup, or give make another PYTHON="
        )
    sys.path.insert(0, str(ROOT))
    import torch

    from support import cli
    from support.runtime import Runtime

    cli.run(lambda: Runtime("cuda"))
    path, *given = sys.argv[1:]
    if given and not (given[0].isdecimal() and int(given[0])):
        sys.exit(f"error: BATCH_SIZE is a whole number above 0, not {given[0]!r}")
    batch_size = int(given[0]) if given else fitting_batch_size(torch.cuda.get_device_properties(0).total_memory)
    print(f"The benchmark's batches have {batch_size} sequences. For another number, add BATCH_SIZE=N")
    sys.exit(0 if check(Path(path), stages(batch_size), SECONDS) else 1)


if __name__ == "__main__":
    main()
