"""A synthetic store as a sparse file: python tests/big_store.py FOLDER TOKENS SENTENCE_LENGTH

Its vocabulary has 70,000 ids. Only the last 4,000 tokens are written; the rest read as id 0, an ordinary word.
"""

import json
import sys
from pathlib import Path

import numpy as np
import tokenizers

VOCAB_SIZE = 70_000


def write(folder, tokens, sentence_length):
    folder.mkdir()
    names = [f"w{i}" for i in range(VOCAB_SIZE - 5)] + ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    words = tokenizers.models.WordLevel({name: i for i, name in enumerate(names)}, "<unk>")
    tokenizer = tokenizers.Tokenizer(words)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    with open(folder / "tokens.bin", "wb") as file:
        file.seek(4 * (tokens - 4000))
        file.write(np.arange(65_000, 69_000, dtype="<u4").tobytes())
    counts = {}
    for name, length in {"sentences": sentence_length, "documents": 13 * sentence_length}.items():
        np.append(np.arange(0, tokens, length), tokens).astype("<i8").tofile(folder / f"{name}.bin")
        counts[name] = -(-tokens // length)
    meta = {"format": 1, "dtype": "<u4", "tokens": tokens, "held_out": [[0, 13 * sentence_length]], **counts}
    (folder / "meta.json").write_text(json.dumps({**meta, "fingerprint": "synthetic", "sources": ["synthetic"]}))


if __name__ == "__main__":
    write(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
