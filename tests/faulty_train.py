"""train.py with a fault on rank 1: faulty_train.py FAULT FLAGS..."""

import math
import os
import signal
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
import train

fault, taken, real_step, real_clock = sys.argv[1], [], train.train_step, time.monotonic


def faulty_step(network, *rest):
    taken.append(None)
    if len(taken) == 5 and fault == "signal":
        os.kill(os.getpid(), signal.SIGTERM)
    if len(taken) == 5 and fault == "nan":
        handle = network.module.output.bias.register_hook(lambda gradient: handle.remove() or gradient * math.nan)
    return real_step(network, *rest)


if os.environ["RANK"] == "1":
    train.train_step = faulty_step
    if fault == "clock":
        time.monotonic = lambda: 1.1 * real_clock()
train.main(sys.argv[2:])
threads = [path.read_text() for path in Path("/proc/self/task").glob("*/comm")]
assert not any("gloo" in name for name in threads), "gloo's threads may abort the process as it exits"
