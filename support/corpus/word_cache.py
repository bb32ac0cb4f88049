"""Tokenizing each distinct word once, which is several times faster than tokenizing running text."""

import json
from array import array
from collections.abc import Sequence
from itertools import chain

from support.corpus.tokenizer import WORD, Tokenizer

MAX_CHARACTERS = 2_000_000  # of all remembered words, which then take about 40 MB


def ends_tokens_at_spaces(tokenizer: Tokenizer) -> bool:
    """Whether a word's ids are sure not to depend on its neighbours, as with RoBERTa's and BERT's tokenizers."""
    definition = json.loads(tokenizer.definition())
    splitter = definition["pre_tokenizer"] or {}
    normalizer = definition["normalizer"] or {}
    kind = splitter.get("type"), normalizer.get("type")
    is_berts = kind == ("BertPreTokenizer", "BertNormalizer")
    is_robertas = kind == ("ByteLevel", None) and splitter["use_regex"]
    is_ours = kind == ("Sequence", None) and splitter["pretokenizers"][0].get("pattern") == {"Regex": WORD}
    is_plain = all(token["special"] for token in definition["added_tokens"]) and not definition["model"].get("dropout")
    return (is_berts or is_robertas or is_ours) and is_plain


class WordCache:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.applies = ends_tokens_at_spaces(tokenizer)
        self.known: dict[str, bytes] = {}
        self.characters = 0

    def encode(self, texts: Sequence[str], is_tidy: bool) -> list[bytes]:
        """Each text's ids as 32-bit numbers. A text is tidy if its only white space is single spaces before words."""
        if not (self.applies and is_tidy):
            return self.encode_afresh(texts)
        if self.characters > MAX_CHARACTERS:
            self.known.clear()
            self.characters = 0
        words = [text.replace(" ", "\n ").split("\n") for text in texts]  # each with the space before it
        new = list(set(chain.from_iterable(words)).difference(self.known))
        self.known.update(zip(new, self.encode_afresh(new), strict=True))
        self.characters += sum(map(len, new))
        return [b"".join(map(self.known.__getitem__, text)) for text in words]

    def encode_afresh(self, texts: Sequence[str]) -> list[bytes]:
        return [array("I", ids).tobytes() for ids in self.tokenizer.encode(texts)]
