"""A released name, which nothing here imports: support.weights.checkpoint is support.checkpoint."""

import sys

from support import checkpoint

sys.modules[f"{__name__}.checkpoint"] = checkpoint
