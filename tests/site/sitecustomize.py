"""Read at the start of each Python that a test launches, to take seconds off its imports."""

import gc
import sys

gc.set_threshold(100_000)
sys.modules.update(scipy=None, sklearn=None)  # users need neither, and nltk imports both if it can
