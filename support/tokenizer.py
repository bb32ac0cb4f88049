"""RoBERTa's tokenizer, or a trained one of its kind. Text stays text: "<mask>" in a sentence is never the mask id."""

import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors, trainers

from support import files, hub
from support.cli import Item, UserError, first_line

ROBERTA = "FacebookAI/roberta-base"
VOCAB_SIZE = 8192  # of one that is trained
HUB_ADVICE = "Use --tokenizer train, or --tokenizer FILE"
ROLES = {  # RoBERTa's name and BERT's
    "cls": ("<s>", "[CLS]"),
    "pad": ("<pad>", "[PAD]"),
    "sep": ("</s>", "[SEP]"),
    "unk": ("<unk>", "[UNK]"),
    "mask": ("<mask>", "[MASK]"),
}
# Rows of published vocabularies that ordinary text never reaches.
UNUSED = re.compile(r"\[unused\d+\]|madeupword\d{4}|<\|(endoftext|padding)\|>|</?s>NOTUSED")
SPACE = "\u2581"  # as SentencePiece writes it
LONGEST_TOKEN = 100  # characters, on average over the start of a text
# RoBERTa's words, but that combining marks and joiners belong to them: Hindi, for one, writes its vowels as marks.
LETTER = r"\p{L}\p{M}\x{200C}\x{200D}"
WORD = rf"'s|'t|'re|'ve|'m|'ll|'d| ?[{LETTER}]+| ?\p{{N}}+| ?[^\s{LETTER}\p{{N}}]+|\s+(?!\S)|\s+"


class Tokenizer:
    """A `tokenizers.Tokenizer` with its special ids by role, and no truncation or padding."""

    def __init__(self, definition: str) -> None:
        try:
            self.backend = tokenizers.Tokenizer.from_str(definition)
        except Exception as error:  # the library raises nothing narrower
            raise UserError(f"not a tokenizer.json: {first_line(error)}") from None
        vocab = self.backend.get_vocab()
        is_bert = "[CLS]" in vocab and "[MASK]" in vocab
        names = {role: berts if is_bert else robertas for role, (robertas, berts) in ROLES.items()}
        self.specials = {role: name for role, name in names.items() if name in vocab}
        for role in ("cls", "pad", "sep", "mask"):
            if role not in self.specials:
                raise UserError(f"the tokenizer has no {' or '.join(ROLES[role])}: use a BERT or RoBERTa tokenizer")
        self.cls_id = vocab[names["cls"]]
        self.pad_id = vocab[names["pad"]]
        self.sep_id = vocab[names["sep"]]
        self.mask_id = vocab[names["mask"]]
        self.unk_id = vocab.get(names["unk"], self.mask_id)
        self.size: int = max(vocab.values()) + 1
        if isinstance(self.backend.model, models.Unigram):
            self.backend = without_special_pieces(self.backend, self.specials.values())
        self.backend.add_special_tokens([name for name in self.specials.values() if name not in self.special_names()])
        self.backend.no_truncation()
        self.backend.no_padding()
        self.backend.encode_special_tokens = True
        # RoBERTa puts two separators between the texts of a pair, BERT one.
        self.pair_separator = [self.sep_id] if is_bert else [self.sep_id, self.sep_id]
        self.pair_overhead = 2 + len(self.pair_separator)  # special tokens in a pair's sequence

    def __reduce__(self) -> tuple[Any, ...]:
        return Tokenizer, (self.definition(),)  # copies go through __init__, as encode_special_tokens is not saved

    def definition(self) -> str:
        return self.backend.to_str()

    def fingerprint(self) -> str:
        """Equal for tokenizers whose ids mean the same."""
        return files.digest(self.backend.get_vocab())

    def special_names(self) -> set[str]:
        return {token.content for token in self.backend.get_added_tokens_decoder().values() if token.special}

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self.backend.encode_batch_fast(texts, add_special_tokens=False)]

    def encode_starts(self, texts: Iterable[str], tokens: int) -> Iterator[list[int]]:
        """At least the first `tokens` ids of each text, in little memory however many and long they are."""
        for batch in in_batches(text[: tokens * LONGEST_TOKEN] for text in texts):
            yield from self.encode(batch)

    def encode_with_offsets(self, texts: Sequence[str]) -> list[tuple[list[int], np.ndarray]]:
        """With each token's first character and its end, (tokens, 2). White space at its start is left out."""
        encoded = []
        for batch in in_batches(texts):
            for text, one in zip(batch, self.backend.encode_batch(batch, add_special_tokens=False), strict=True):
                offsets = [(end - len(text[start:end].lstrip()), end) for start, end in one.offsets]
                encoded.append((one.ids, np.array(offsets, np.int32).reshape(-1, 2)))
        return encoded

    def decode(self, ids: Sequence[int]) -> str:
        return self.backend.decode(ids, skip_special_tokens=False)

    def join(self, first: list[int], second: list[int] | None = None) -> tuple[list[int], int]:
        """One text or a pair between special tokens, and the position at which the second segment starts."""
        if second is None:
            return [self.cls_id, *first, self.sep_id], len(first) + 2
        head = [self.cls_id, *first, *self.pair_separator]
        return [*head, *second, self.sep_id], len(head)

    def texts(self) -> list[str | None]:
        """What each id decodes to in the middle of a text, its space included; None for a special or unused one."""
        special = self.special_names()
        prefix = getattr(self.backend.model, "continuing_subword_prefix", None) or ""
        texts: list[str | None] = [None] * self.size
        for token, index in self.backend.get_vocab().items():
            if token not in special and not UNUSED.fullmatch(token):
                text = self.decode([index]).removeprefix(prefix)
                has_space = not token.startswith(prefix) if prefix else token.startswith(SPACE)
                texts[index] = " " + text.removeprefix(" ") if has_space else text
        return texts


def without_special_pieces(backend: tokenizers.Tokenizer, names: Collection[str]) -> tokenizers.Tokenizer:
    """A unigram model lists special tokens as ordinary pieces. Make them too unlikely ever to be picked."""
    definition = json.loads(backend.to_str())
    for piece in definition["model"]["vocab"]:
        if piece[0] in names:
            piece[1] = -1e6
    return tokenizers.Tokenizer.from_str(json.dumps(definition))


def check_known(unknown: int, tokens: int, what: str, advice: str) -> None:
    if unknown > tokens / 2:
        raise UserError(f"{unknown / tokens:.0%} of the tokens of {what} are unknown to the tokenizer: {advice}")


def in_batches(items: Iterable[Item], characters: Callable[[Any], int] = len) -> Iterator[list[Item]]:
    """About 200,000 characters at a time, since the library needs over 100 bytes for each that it is given."""
    batch = []
    size = 0
    for item in items:
        batch.append(item)
        size += characters(item) + 10
        if size > 200_000:
            yield batch
            batch = []
            size = 0
    if batch:
        yield batch


def pad(sequences: Sequence[Any], pad_id: int) -> tuple[np.ndarray, np.ndarray]:
    """Sequences of ids as one array, padded to the longest; and its mask, which is false on the padding."""
    lengths = np.array([len(sequence) for sequence in sequences])
    mask = np.arange(lengths.max()) < lengths[:, None]
    ids = np.full(mask.shape, pad_id, np.int64)
    ids[mask] = np.concatenate(sequences)
    return ids, mask


# Loading and training.


def is_the_papers(name: str | Path) -> bool:
    """Whether `load` can give it."""
    return name == ROBERTA or Path(name, "tokens.bin").exists()


def load(name: str | Path) -> Tokenizer:
    """RoBERTa's from the Hub, or a prepared corpus's."""
    folder = hub.fetch_model(ROBERTA, ["tokenizer.json"], HUB_ADVICE) if name == ROBERTA else Path(name)
    return read(folder / "tokenizer.json")


def read(path: Path) -> Tokenizer:
    try:
        return Tokenizer(path.read_text("utf-8-sig"))
    except (UserError, UnicodeDecodeError) as error:
        raise UserError(f"{path}: {first_line(error)}") from None


def train(texts: Iterable[str], vocab_size: int) -> Tokenizer:
    """A byte-level BPE of RoBERTa's kind."""
    backend = byte_level(models.BPE())
    words = pre_tokenizers.Split(tokenizers.Regex(WORD), "isolated")
    backend.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(False, use_regex=False)])
    bpe = trainers.BpeTrainer(
        vocab_size=vocab_size,
        min_frequency=2,
        special_tokens=[names[0] for names in ROLES.values()],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(map(with_short_words, texts), bpe)
    return finish_roberta(backend)


def with_short_words(text: str) -> str:
    """A trainer's time grows with the square of a word's length."""
    return re.sub(r"(\S{100})(?=\S)", r"\1 ", text)


def byte_level(model: models.BPE) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return backend


def finish_roberta(backend: tokenizers.Tokenizer) -> Tokenizer:
    backend.add_special_tokens([tokenizers.AddedToken("<mask>", lstrip=True, special=True)])
    tokenizer = Tokenizer(backend.to_str())
    ends = ("</s>", tokenizer.sep_id), ("<s>", tokenizer.cls_id)
    tokenizer.backend.post_processor = processors.RobertaProcessing(*ends, add_prefix_space=False)
    return tokenizer
