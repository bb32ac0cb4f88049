"""Threads that share a busy machine fairly. OpenMP reads this when torch is imported, so a command imports it first.

Between two operators, a thread that has no work spins, by default for milliseconds. Beside another program it then
holds a core that the thread it waits for needs. Never spinning would slow an idle machine, so it spins briefly.
"""

import os
from pathlib import Path

CPU_INFO = Path("/proc/cpuinfo")
IS_AMD = CPU_INFO.exists() and "AuthenticAMD" in CPU_INFO.read_text()
SPINS = 20_000 if IS_AMD else 2000  # a spin is far shorter on AMD's processors than on Intel's

if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", str(SPINS))
