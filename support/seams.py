"""A released name, which nothing here imports: support.seams.task is extras.system."""

import sys

from extras import system

sys.modules[f"{__name__}.task"] = system
