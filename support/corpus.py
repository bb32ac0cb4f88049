"""A released name, which nothing here imports: support.corpus.tokenizer is support.tokenizer."""

import sys

from support import tokenizer

sys.modules[f"{__name__}.tokenizer"] = tokenizer
