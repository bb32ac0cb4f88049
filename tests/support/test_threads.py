"""OpenMP's own account of its settings shows that ours came before torch did."""

import os
import re
import sys
from pathlib import Path

import pytest
from helpers import ROOT, python

from support import threads

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only torch's Linux wheels have GNU's OpenMP")


@pytest.mark.parametrize(
    ("module", "own", "spins"),
    [
        ("train", {}, threads.SPINS),
        ("finetune", {}, threads.SPINS),
        ("tools.probe", {}, threads.SPINS),
        ("train", {"GOMP_SPINCOUNT": "7"}, 7),
        ("train", {"OMP_WAIT_POLICY": "PASSIVE"}, 0),
    ],
)
def test_threads_spin_briefly_unless_the_user_says_otherwise(module, own, spins):
    environment = {name: value for name, value in os.environ.items() if name != "GOMP_SPINCOUNT"}
    # It ends as soon as torch's library has been loaded.
    hook = "lambda event, details: event == 'import' and details[0].startswith('torch.nn') and os._exit(0)"
    Path("launch.py").write_text(f"import os, sys; sys.addaudithook({hook}); import {module}")
    done = python("launch.py", env=environment | own | {"OMP_DISPLAY_ENV": "verbose", "PYTHONPATH": str(ROOT)})
    assert set(re.findall(r"GOMP_SPINCOUNT = '(\d+)'", done.stderr)) == {str(spins)}
