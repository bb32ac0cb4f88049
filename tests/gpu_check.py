"""make gpu-check: the GPU tests, then the benchmark, within eight minutes and into one JSON file.

The file is written again after each stage, and a stage that runs out of time is stopped and recorded as such.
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
from xml.etree import ElementTree

ROOT = Path(__file__).parents[1]
SECONDS = 460


def read_tests(path):
    """Each test's name, with passed, skipped, or the message of its failure."""
    outcomes = {}
    for case in ElementTree.parse(path).iter("testcase"):
        faults = [f"{part.tag}: {part.get('message')}" for part in case if part.tag in ("failure", "error")]
        without_fault = "passed" if case.find("skipped") is None else "skipped"
        outcomes[case.get("name")] = faults[0] if faults else without_fault
    return outcomes


def read_figures(path):
    return json.loads(path.read_text())


def stages():
    """A name, Python's arguments up to the file that they write, a reader for it, and the most seconds."""
    workers = ["-n", "4"] if importlib.util.find_spec("xdist") else []
    bench = "-m tools.bench --device cuda --rounds 5 --cases".split()
    return [
        ("tests", ["-m", "pytest", "tests/test_gpu.py", *workers, "--junitxml"], read_tests, 180),
        ("small", [*bench, "shuffle_random", "mlm", "--size", "small", "--json"], read_figures, 90),
        ("small, compiled", [*bench, "shuffle_random", "--size", "small", "--compile", "--json"], read_figures, 150),
        ("base, compiled", [*bench, "shuffle_random", "--size", "base", "--compile", "--json"], read_figures, SECONDS),
    ]


def run_stage(arguments, read, seconds):
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "output")
        environment = os.environ | {"HF_HUB_OFFLINE": "1"}
        process = subprocess.Popen([sys.executable, *arguments, path], cwd=ROOT, env=environment, process_group=0)
        try:
            outcome = "failed" if process.wait(max(0, seconds)) else "passed"
        except subprocess.TimeoutExpired:
            outcome = "out of time"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        return {"outcome": outcome, "seconds": time.monotonic() - start, "found": read(path) if path.exists() else None}


def check(path, stages, seconds):
    deadline = time.monotonic() + seconds
    report = {}
    for name, arguments, read, most in stages:
        report[name] = run_stage(arguments, read, min(most, deadline - time.monotonic()))
        path.write_text(json.dumps({"format": 1, "stages": report}, indent=1) + "\n")
    for name, stage in report.items():
        print(f"{name}: {stage['outcome']} ({stage['seconds']:.0f}s)")
    print(f"wrote {path}")
    return all(stage["outcome"] == "passed" for stage in report.values())


def main():
    needed = ("torch", "tokenizers", "tqdm", "transformers", "pytest", "hypothesis")
    if missing := [name for name in needed if not importlib.util.find_spec(name)]:
        sys.exit(f"error: {sys.executable} lacks {', '.join(missing)}: install them, or give make another PYTHON=")
    sys.path.insert(0, str(ROOT))
    from support import cli
    from support.runtime import choose_device

    cli.run(lambda: choose_device("cuda"))
    sys.exit(0 if check(Path(sys.argv[1]), stages(), SECONDS) else 1)


if __name__ == "__main__":
    main()
