"""Passages to sentences to token ids, on all cores."""

import json
import multiprocessing
import os
import re
import signal
import unicodedata
from array import array
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from functools import lru_cache
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np

from support.cli import become_worker
from support.sources import OTHER_ENDING, Passage, pattern
from support.tokenizer import WORD, Tokenizer, in_batches

MAX_CHARACTERS = 2_000_000  # of all remembered words, which then take about 40 MB
FIRST_SEQUENCE = 510  # tokens in a sequence of the paper's, without its two special ones
PARAGRAPH_BREAK = re.compile(r"\n\s*\n")
# A possible end of sentence, with any closing quotes. Cutting before white space changes no token.
ASCII_ENDING = re.compile(r"""[.?!]["')\]}_]*+(?=\s+(\S{1,40}))""")
ANY_ENDING = rf"""[.?!][\p{{Pe}}\p{{Pf}}\p{{Pi}}"'_]*+(?=\s+(\S{{1,40}}))|{OTHER_ENDING}"""


def paragraphs(passage: Passage, keep_newlines: bool) -> list[str]:
    """In composed Unicode, with white space tidied. Each paragraph starts with what parts it from the last."""
    text = unicodedata.normalize("NFC", passage.text)
    if keep_newlines:
        parts = ["\n" + line.rstrip() for line in text.split("\n") if line.strip()]
        joint = "\n" if "\n" in text[: len(text) - len(text.lstrip())] else ""
    else:
        parts = [" " + " ".join(part.split()) for part in PARAGRAPH_BREAK.split(text) if part.strip()]
        joint = " " if text[0].isspace() else ""
    return [("" if passage.starts_document else joint) + parts[0][1:], *parts[1:]]


class Splitter:
    """Sentences by NLTK's Punkt, which learns abbreviations from the text itself, so nothing is downloaded."""

    def __init__(self, texts: Iterable[str]) -> None:
        from nltk.tokenize.punkt import PunktSentenceTokenizer, PunktTrainer

        trainer = PunktTrainer()
        trainer.train(re.sub(r"\S{100,}", " ", " ".join(texts)))
        learnt = trainer.get_params()
        learnt.abbrev_types |= {"mr", "mrs", "ms", "dr", "st", "e.g", "i.e", "vs"}  # a small sample may lack them
        self.punkt = PunktSentenceTokenizer(learnt)
        self.doubtful = learnt.abbrev_types | {first for first, _ in learnt.collocations}

    def ends_sentence(self, word: str, following: str) -> bool:
        """Whether the full stop after `word` does. For a plain word Punkt always says yes, and asking it is slow."""
        if len(word) > 1 and word.isalpha() and word.lower() not in self.doubtful:
            return True
        return has_break(self.punkt, f"{word}. {following}")

    def split(self, paragraph: str) -> Iterator[str]:
        """Pieces that join to the paragraph."""
        start = 0
        for ending in (ASCII_ENDING if paragraph.isascii() else pattern(ANY_ENDING)).finditer(paragraph):
            at = ending.start()
            word = paragraph[max(start, at - 40) : at].rpartition(" ")[2]
            if paragraph[at] != "." or self.ends_sentence(word, ending[1]):
                yield paragraph[start : ending.end()]
                start = ending.end()
        yield paragraph[start:]


@lru_cache(maxsize=2**14)
def has_break(punkt: Any, two_words: str) -> bool:
    return punkt.text_contains_sentbreak(two_words)


class Encoded(NamedTuple):
    tokens: np.ndarray
    sentence_lengths: np.ndarray
    starts_document: np.ndarray  # for each sentence
    words: int
    characters: int


class SentenceEncoder:
    def __init__(self, tokenizer: Tokenizer, splitter: Splitter, keep_newlines: bool) -> None:
        self.cache = WordCache(tokenizer)
        self.splitter = splitter
        self.keep_newlines = keep_newlines

    def __call__(self, passages: list[Passage]) -> Encoded:
        sentences: list[bytes] = []  # four to a token
        starts: list[bool] = []
        words = 0
        for passage in passages:
            texts = [s for text in paragraphs(passage, self.keep_newlines) for s in self.splitter.split(text)]
            encoded = self.cache.encode(texts, is_tidy=not self.keep_newlines)
            if passage.first_sequence_only:
                fitting = np.searchsorted(np.cumsum([len(ids) for ids in encoded]), 4 * FIRST_SEQUENCE, side="right")
                encoded = encoded[:fitting] or [encoded[0][: 4 * FIRST_SEQUENCE]]
            words += len("".join(texts[: len(encoded)]).split())
            encoded = [ids for ids in encoded if ids]  # WordPiece drops control characters
            sentences += encoded
            starts += [passage.starts_document and i == 0 for i in range(len(encoded))]
        tokens = np.frombuffer(b"".join(sentences), np.uint32)
        lengths = np.array([len(ids) // 4 for ids in sentences], np.int64)
        return Encoded(tokens, lengths, np.array(starts, bool), words, sum(len(p.text) for p in passages))


# Two ways to go faster: tokenizing each distinct word once, and worker processes.


def ends_tokens_at_spaces(tokenizer: Tokenizer) -> bool:
    """Whether a word's ids are sure not to depend on its neighbours, as with RoBERTa's and BERT's tokenizers."""
    definition = json.loads(tokenizer.definition())
    splitter = definition["pre_tokenizer"] or {}
    normalizer = definition["normalizer"] or {}
    kind = splitter.get("type"), normalizer.get("type")
    first = splitter.get("pretokenizers", [splitter])[0]
    is_berts = first.get("type") == "BertPreTokenizer" and normalizer.get("type") == "BertNormalizer"
    is_robertas = kind == ("ByteLevel", None) and splitter["use_regex"]
    is_ours = kind == ("Sequence", None) and first.get("pattern") == {"Regex": WORD}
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


def encode_all(passages: Iterable[Passage], encoder: SentenceEncoder) -> Iterator[Encoded]:
    """In order, with only a few batches in memory. Worker processes start only if there is enough to repay them."""
    batches = in_batches(passages, lambda passage: len(passage.text))
    first = list(islice(batches, 40))
    cores = min(32, len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1)
    if len(first) < 40 or cores == 1:
        yield from map(encoder, chain(first, batches))
        return
    with ProcessPoolExecutor(cores, multiprocessing.get_context("spawn"), start_worker, (encoder,)) as pool:
        waiting: deque[Future[Encoded]] = deque()
        for batch in chain(first, batches):
            waiting.append(pool.submit(encode_in_worker, batch))
            if len(waiting) > 3 * cores:
                yield waiting.popleft().result()
        yield from (future.result() for future in waiting)


worker_encoder: SentenceEncoder  # set in worker processes alone


def start_worker(encoder: SentenceEncoder) -> None:
    global worker_encoder
    worker_encoder = encoder
    become_worker()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # by which the pool ends the others if one dies


def encode_in_worker(passages: list[Passage]) -> Encoded:
    return worker_encoder(passages)
