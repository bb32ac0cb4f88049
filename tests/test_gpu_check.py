import os
from pathlib import Path

import gpu_check
from helpers import ROOT, read_json, script

from support import cli
from tools import bench


def test_every_stage_is_recorded_and_the_deadline_holds():
    Path("test_toy.py").write_text("def test_good(): pass\ndef test_bad(): assert 1 == 2\n")
    toy = ["-m", "pytest", "-c", os.devnull, "-p", "no:cacheprovider", str(Path("test_toy.py").resolve()), "--junitxml"]
    stages = [
        ("tests", toy, gpu_check.read_tests, 100),
        ("figures", ["-c", "import sys; open(sys.argv[1], 'w').write('[3]')"], gpu_check.read_figures, 100),
    ]
    assert not gpu_check.check(Path("report.json"), stages, 200)
    tests, figures = read_json("report.json")["stages"].values()
    assert tests["found"] == {"test_good": "passed", "test_bad": "failure: assert 1 == 2"}
    assert (tests["outcome"], figures["outcome"], figures["found"]) == ("failed", "passed", [3])

    assert not gpu_check.check(Path("report.json"), [("slow", ["-c", "while True: pass"], None, 1000)], 0.1)
    assert read_json("report.json")["stages"]["slow"]["outcome"] == "out of time"


def test_the_benchmarks_flags_are_real():
    for _, arguments, _, _ in gpu_check.stages()[1:]:
        assert cli.parse(bench.Settings, None, [*arguments[2:], "file"])["json"] == "file"


def test_the_gpu_tests_and_their_fixtures_need_neither_nltk_nor_datasets():
    Path("check.py").write_text(
        "import sys, pytest\nsys.modules.update(nltk=None, datasets=None)\nsys.exit(pytest.main(sys.argv[1:]))\n"
    )
    done = script("check.py -p no:cacheprovider --setup-only -k extras", ROOT / "tests/test_gpu.py")
    assert done.returncode == 0 and "SETUP    S checkpoints" in done.stdout, done.stdout
