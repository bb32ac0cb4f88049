import os
import subprocess
from pathlib import Path

import gpu_check
from helpers import ROOT, read_json, script, wait_until

from support import cli
from tools import bench

TOY = """
import time
def test_good(): pass
def test_bad(): assert 1 == 2
def test_slow():
    open({mark!r}, "w").close()
    time.sleep(300)
"""


def test_every_stage_is_recorded_and_one_that_is_stopped_keeps_its_results(monkeypatch):
    Path("test_toy.py").write_text(TOY.format(mark=os.path.abspath("is_slow")))
    toy = f"-m pytest -c {os.devnull} -p no:cacheprovider -p gpu_check {Path('test_toy.py').resolve()} --outcomes"
    wait = subprocess.Popen.wait

    def out_of_time_once_slow(process, timeout=None):
        if timeout and "pytest" in process.args:
            wait_until(Path("is_slow").exists)
            timeout = 0.01
        return wait(process, timeout)

    monkeypatch.setattr(subprocess.Popen, "wait", out_of_time_once_slow)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    stages = [("tests", toy.split(), 100), ("figures", ["-c", "import sys; open(sys.argv[1], 'w').write('[3]')"], 100)]
    assert not gpu_check.check(Path("report.json"), stages, 200)
    tests, figures = read_json("report.json")["stages"].values()
    assert tests["found"] == {"test_good": "passed", "test_bad": "failed: assert 1 == 2"}
    assert (tests["outcome"], figures["outcome"], figures["found"]) == ("out of time", "passed", [3])

    assert not gpu_check.check(Path("report.json"), [("slow", ["-c", "while True: pass"], 1000)], 0.1)
    assert read_json("report.json")["stages"]["slow"]["outcome"] == "out of time"


def test_the_benchmarks_get_the_batch_size_and_compile_last_and_never_at_base():
    stages = gpu_check.stages(5)
    benchmarks = [cli.parse(bench.Settings, None, [*words[2:], "file"]) for _, words, _ in stages if "--json" in words]
    assert {(one["batch_size"], one["json"]) for one in benchmarks} == {(5, "file")}
    assert [one["size"] for one in benchmarks if one.get("compile")] == ["small"]
    assert ["compile" in name for name, _, _ in stages] == [False, False, False, True, True]
    assert [gpu_check.fitting_batch_size(gigabytes * 2**30) for gigabytes in (8, 14.7, 24, 80)] == [4, 8, 12, 32]


def test_the_gpu_tests_and_their_fixtures_need_no_library_for_reading_data():
    Path("check.py").write_text(
        "import sys, pytest\nsys.modules.update(nltk=None, datasets=None, backports=None, python_calamine=None)\n"
        "sys.exit(pytest.main(sys.argv[1:]))\n"
    )
    done = script("check.py -p no:cacheprovider --setup-only -k extras", ROOT / "tests/test_gpu.py")
    assert done.returncode == 0 and "SETUP    S checkpoints" in done.stdout, done.stdout
