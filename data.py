"""Prepare a corpus for train.py: python data.py my_text/ more.jsonl --out corpora/mine

Documents become a token store, which is cut into sequences, which are dealt into batches (the paper's appendix C.2).
The paper's corpus is `wikibooks`: the first sequence of each English Wikipedia article, and all of BookCorpus.

- The store is one memory-mapped array of token ids, with the offsets at which sentences and documents start.
- A sequence is a range of that array, so the index of sequences is small and no text is stored twice.
- The sequences of a step are computed from the seed and the step alone: there is no loader, and no state to save.
"""

import hashlib
import math
import random
import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import chain, pairwise
from pathlib import Path

import numpy as np

from support import cli, files, sentences, store
from support import tokenizer as tokenizers
from support.cli import UserError, note, option
from support.sources import Reader, Source, lacks_spaces, spread_sample
from support.tokenizer import Tokenizer

__all__ = ["Corpus", "Rows", "Settings", "main", "prepare"]

# Text is held out until the first of these is reached.
HELD_OUT_SHARE = 0.02
HELD_OUT_TOKENS = 1_000_000
HELD_OUT_DOCUMENTS = 2_000

# Characters that the tokenizer and the sentence splitter learn from.
TOKENIZER_SAMPLE = 10_000_000
PUNKT_SAMPLE = 500_000
MIN_VOCAB_SIZE = 256 + len(tokenizers.ROLES)  # the bytes and the special tokens

SOURCES_HELP = "files, folders, Hub data sets (namespace/name[:config]), wikibooks, wikitext or sample"
SPLITS_HELP = "blank-line, line, title or marker:TEXT"
TOKENIZER_HELP = "a Hub id, file, folder or checkpoint; or train, train-unigram or train-uncased (default: RoBERTa's)"


split_rule = cli.checked(str, re.compile(r"blank-line|line|title|marker:.*\S.*").fullmatch, SPLITS_HELP)


@dataclass(frozen=True)
class Settings:
    sources: tuple[str, ...] = option(cli.REQUIRED, SOURCES_HELP, positional=True, nargs="+")
    out: str = option("", "the corpus folder (default: corpora/NAME for a single source)", cli.path)
    tokenizer: str = option("", TOKENIZER_HELP)
    vocab_size: int | None = option(None, "of a trained tokenizer (default: 8192)", cli.at_least(MIN_VOCAB_SIZE))
    encoding: str | None = option(None, cli.ENCODING_HELP, cli.encoding)
    text_column: str = option("text", "in JSON Lines, CSV, Parquet, Arrow and Hub data sets")
    split_on: str | None = option(None, f"what else ends a document: {SPLITS_HELP}", split_rule)
    keep_newlines: bool = option(False, "keep line breaks and indentation instead of joining lines", bool)
    overwrite: bool = option(False, "replace an existing corpus", bool)


# From documents to a token store.


def prepare(settings: Settings, out: Path) -> "Corpus":
    """Any other text than the paper's and the sample, and any other tokenizer, goes to extras/."""
    name = settings.tokenizer or tokenizers.ROBERTA
    is_built_in = (
        set(settings.sources) <= set(Reader.built_in) and not settings.split_on and settings.text_column == "text"
    )
    if is_built_in and (name == "train" or tokenizers.is_the_papers(name)):
        write_corpus(settings, out, Reader(), choose_tokenizer)
    else:
        from extras.readers import own_text

        own_text.write_corpus(settings, out)
    return Corpus(out)


def write_corpus(
    settings: Settings, out: Path, reader: Reader, choose_tokenizer: Callable[[Settings, Sequence[Source]], Tokenizer]
) -> None:
    sources = [source for name in settings.sources for source in reader.open(name, out)]
    with store.staging(out, settings.overwrite) as folder:
        definition = choose_tokenizer(settings, sources).definition()
        files.write_text(folder / "tokenizer.json", definition)
        tokenizer = Tokenizer(definition)
        splitter = sentences.Splitter(sample_text(settings, sources, PUNKT_SAMPLE, whole=False))
        encoder = sentences.SentenceEncoder(tokenizer, splitter, settings.keep_newlines)
        reader.skipped.clear()  # of what the samples met

        dtype = "<u2" if tokenizer.size <= 2**16 else "<u4"
        passages = chain.from_iterable(source.passages() for source in sources)
        counts = write_store(
            folder, store.with_progress(sentences.encode_all(passages, encoder), sources), dtype, tokenizer.unk_id
        )
        if counts["tokens"] < 2:
            raise UserError(f"found no text to train on in {', '.join(settings.sources)}")
        tokenizers.check_known(counts["unknown_tokens"], counts["tokens"], "this text", "use --tokenizer train")

        meta = {"format": store.FORMAT, "dtype": dtype, **counts}
        documents = np.memmap(folder / "documents.bin", "<i8", mode="r")
        hashes = document_hashes(np.memmap(folder / "tokens.bin", dtype, mode="r"), documents)
        meta["held_out"] = hold_out(documents, hashes)
        meta["repeated_documents"] = len(hashes) - len(np.unique(hashes))
        meta["repeated_files"] = reader.opened.total() - len(reader.opened)
        meta["skipped_files"] = len(reader.passed_over)
        meta["fingerprint"] = files.digest(*sorted(folder.glob("*.bin")), meta["held_out"], tokenizer.fingerprint())
        meta |= {
            "sources": list(settings.sources),
            "origin": store.origin_of(asdict(settings), sources),
            "skipped_rows": dict(reader.skipped),
        }
        files.write_json(folder / "meta.json", meta)


def sample(out: Path) -> "Corpus":
    """The built-in sample, prepared by whichever process asks first."""
    files.make_folder(out)
    with files.lock(out / ".first"):
        return Corpus(out) if (out / "meta.json").exists() else prepare(Settings(("sample",)), out)


def choose_tokenizer(
    settings: Settings, sources: Sequence[Source], load: Callable[[str], Tokenizer] = tokenizers.load
) -> Tokenizer:
    name = settings.tokenizer or ("train" if settings.sources == ("sample",) else tokenizers.ROBERTA)
    if name == "train":
        texts = sample_text(settings, sources, TOKENIZER_SAMPLE, whole=True)
        return tokenizers.train(texts, settings.vocab_size or tokenizers.VOCAB_SIZE)
    if settings.vocab_size:
        raise UserError("--vocab-size goes with --tokenizer train")
    return load(name)


def sample_text(settings: Settings, sources: Sequence[Source], characters: int, whole: bool) -> list[str]:
    passages = spread_sample(sources, characters, whole)
    return ["".join(sentences.paragraphs(passage, settings.keep_newlines)) for passage in passages]


def write_store(folder: Path, batches: Iterable[sentences.Encoded], dtype: str, unknown_id: int) -> dict[str, int]:
    """Write the three files, and return their counts."""
    counts = {"documents": 0, "sentences": 0, "tokens": 0, "words": 0, "unknown_tokens": 0}
    with (
        files.synced(folder / "tokens.bin", "wb") as token_file,
        files.synced(folder / "sentences.bin", "wb") as sentence_file,
        files.synced(folder / "documents.bin", "wb") as document_file,
    ):
        for batch in batches:
            starts = (counts["tokens"] + batch.sentence_lengths.cumsum() - batch.sentence_lengths).astype("<i8")
            is_first = batch.starts_document | (starts == 0)
            token_file.write(batch.tokens.astype(dtype).tobytes())
            sentence_file.write(starts.tobytes())
            document_file.write(starts[is_first].tobytes())
            counts["documents"] += int(is_first.sum())
            counts["sentences"] += len(starts)
            counts["tokens"] += len(batch.tokens)
            counts["words"] += batch.words
            counts["unknown_tokens"] += int((batch.tokens == unknown_id).sum())
        for file in (sentence_file, document_file):  # both end with the token count
            file.write(np.array(counts["tokens"], "<i8").tobytes())
    return counts


def document_hashes(tokens: np.ndarray, documents: np.ndarray) -> np.ndarray:
    """A hash of each document, which is equal for its copies."""
    view = tokens.data
    digests = (hashlib.blake2b(view[start:stop], digest_size=8).digest() for start, stop in pairwise(documents.data))
    return np.fromiter(map(int.from_bytes, digests), np.uint64, len(documents) - 1)


def hold_out(documents: np.ndarray, hashes: np.ndarray) -> list[tuple[int, int]]:
    """Token ranges for evaluation: random documents, or the end of the text if documents are few and long.

    All copies of a held-out document are held out with it, so that none is trained on.
    """
    order = hashes.argsort(kind="stable")

    def copies(document: int) -> np.ndarray:
        first, last = (hashes.searchsorted(hashes[document], side, order) for side in ("left", "right"))
        return order[first:last]

    budget = max(1, min(int(HELD_OUT_SHARE * documents[-1]), HELD_OUT_TOKENS))
    return random_documents(documents, copies, budget) or end_of_text(documents, copies, budget)


def random_documents(documents: np.ndarray, copies: Callable[[int], np.ndarray], budget: int) -> list[tuple[int, int]]:
    """Whole ones, of at most `budget` tokens in all. Nothing, if they are few and fill under a tenth of that."""
    count = len(documents) - 1
    left = budget
    chosen: set[int] = set()
    for document in random.Random(0).sample(range(count), min(count, HELD_OUT_DOCUMENTS)):
        size = len(copies(document)) * int(documents[document + 1] - documents[document])
        if size <= left and document not in chosen:
            chosen.update(copies(document).tolist())
            left -= size
    if count < HELD_OUT_DOCUMENTS and left > 0.9 * budget:
        return []
    return [(int(documents[document]), int(documents[document + 1])) for document in sorted(chosen)]


def end_of_text(documents: np.ndarray, copies: Callable[[int], np.ndarray], budget: int) -> list[tuple[int, int]]:
    """The last `budget` tokens or so, counting those of copies."""
    left = budget
    starts: dict[int, int] = {}  # of the held-out end of a document, by where that document ends
    for document in reversed(range(len(documents) - 1)):
        ends = documents[copies(document) + 1].tolist()
        if ends[0] not in starts:
            length = min(int(documents[document + 1] - documents[document]), math.ceil(left / len(ends)))
            starts |= {end: end - length for end in ends}
            left -= length * len(ends)
        if left <= 0:
            break
    return sorted((start, end) for end, start in starts.items())


# From the store to sequences.


class Corpus:
    def __init__(self, folder: Path | str) -> None:
        self.folder = folder = Path(folder)
        self.meta = meta = store.read_meta(folder)
        self.tokens = store.mapped(folder / "tokens.bin", meta["dtype"], meta["tokens"])
        self.sentences = store.mapped(folder / "sentences.bin", "<i8", meta["sentences"] + 1)
        self.documents = store.mapped(folder / "documents.bin", "<i8", meta["documents"] + 1)
        self.tokenizer = tokenizers.read(folder / "tokenizer.json")
        edges = [0, *chain.from_iterable(meta["held_out"]), len(self.tokens)]
        self.training_ranges = list(zip(edges[0::2], edges[1::2], strict=True))

    def counts(self) -> np.ndarray:
        """How often each id occurs in the training text."""
        ranges = ((at, min(at + 2**22, end)) for start, end in self.training_ranges for at in range(start, end, 2**22))
        counts = (np.bincount(self.tokens[start:end], minlength=self.tokenizer.size) for start, end in ranges)
        return store.cached(self.folder / f"counts-{self.meta['fingerprint']}.npy", lambda: sum(counts))

    def rows(self, length: int, kind: str = "doc", held_out: bool = False) -> "Rows":
        """The training or held-out sequences of at most `length` tokens, the special ones included."""
        if length < 3 or kind not in ("doc", "full"):
            raise ValueError("sequences are doc or full, and at least 3 tokens long")
        ranges = self.meta["held_out"] if held_out else self.training_ranges
        sequences = chain.from_iterable(self.cut(start, stop, length - 2, kind) for start, stop in ranges)
        name = f"rows-{self.meta['fingerprint']}-{kind}-{length}-{'held-out' if held_out else 'train'}.npy"
        return Rows(self, store.cached(self.folder / name, lambda: np.fromiter(sequences, (np.int64, 2))))

    def cut(self, start: int, stop: int, room: int, kind: str) -> Iterator[tuple[int, int]]:
        """Fill sequences with whole sentences: of one document (doc), or running on across documents (full).

        These are RoBERTa's DOC-SENTENCES and FULL-SENTENCES. Only a sentence too long for one sequence is split.
        """
        sentence_starts = self.sentences.data  # as memoryviews, for speed
        document_starts = self.documents.data
        while start < stop:
            reach = start + room
            next_document = bisect_right(document_starts, start)
            while (boundary := document_starts[next_document]) < min(reach, stop):
                reach = boundary if kind == "doc" else reach - 1  # a separator takes a place
                next_document += 1
            last_boundary = sentence_starts[bisect_right(sentence_starts, reach) - 1]
            if reach >= stop:
                end = stop
            elif last_boundary > start:
                end = last_boundary
            else:
                end = reach
            yield start, end
            start = end


# From sequences to batches.


@dataclass(frozen=True)
class Rows:
    """A corpus's sequences, each known by its number. One of them is a row of a batch."""

    corpus: Corpus
    index: np.ndarray  # (sequences, 2): where each starts and stops in the store

    def __len__(self) -> int:
        return len(self.index)

    def lengths(self) -> np.ndarray:
        """The sequences' tokens, with the two special ones. In a large corpus, those of an even sample."""
        starts, stops = self.index[:: 1 + len(self) // 2000].T
        return stops - starts + 2

    def longest(self) -> int:
        return int(self.lengths().max())

    def row(self, number: int) -> np.ndarray:
        """<s> text </s>, with another </s> wherever a document ends inside it."""
        start, stop = self.index[number]
        tokenizer = self.corpus.tokenizer
        separators = offsets_inside(self.corpus.documents, start, stop)
        text = np.insert(self.corpus.tokens[start:stop], separators, tokenizer.sep_id)
        return np.concatenate([[tokenizer.cls_id], text, [tokenizer.sep_id]])

    def sentence_starts(self, number: int) -> list[int]:
        """Where sentences start in a sequence's text, the first left out."""
        return offsets_inside(self.corpus.sentences, *self.index[number]).tolist()

    def batch(self, numbers: Iterable[int]) -> np.ndarray:
        """Those sequences, padded to the longest."""
        ids, _ = tokenizers.pad([self.row(number) for number in numbers], self.corpus.tokenizer.pad_id)
        return ids

    def for_step(self, step: int, batch_size: int, seed: int, seen: int = 0) -> list[int]:
        """The numbers of a step's sequences. Each epoch has its own order; a step may straddle two.

        A run that continues another has `seen` so many sequences before its first step.
        """
        first = seen + step * batch_size
        places = (divmod(place, len(self)) for place in range(first, first + batch_size))
        return [shuffled(place, len(self), key=f"{seed} {epoch}") for epoch, place in places]


def offsets_inside(offsets: np.ndarray, start: int, stop: int) -> np.ndarray:
    """Those strictly between `start` and `stop`, counted from `start`."""
    return offsets[offsets.searchsorted(start, "right") : offsets.searchsorted(stop)] - start


def shuffled(place: int, count: int, key: str) -> int:
    """Item `place` of a random permutation of range(count), found without building the permutation.

    A Feistel network permutes the numbers of so many bits; applying it until the result is in range permutes the range.
    """
    bits = max(1, ((count - 1).bit_length() + 1) // 2)
    while True:
        left, right = divmod(place, 1 << bits)
        for turn in range(4):
            noise = hashlib.blake2b(f"{key} {turn} {right}".encode(), digest_size=8).digest()
            left, right = right, left ^ int.from_bytes(noise) % (1 << bits)
        place = left << bits | right
        if place < count:
            return place


# The command.


def tokenizer_fit(corpus: Corpus, settings: Settings) -> str:
    """How well the tokenizer suits the text."""
    starts = range(0, len(corpus.tokens), max(200, len(corpus.tokens) // 50))
    if lacks_spaces("".join(corpus.tokenizer.decode(corpus.tokens[at : at + 200].tolist()) for at in starts)):
        return "tokens a word cannot be counted, as this text puts no spaces between its words"
    per_word = corpus.meta["tokens"] / max(1, corpus.meta["words"])
    if per_word <= 1.8 or settings.tokenizer.startswith("train") or settings.sources[0] in Reader.built_in:
        return f"{per_word:.2f} tokens a word"
    return f"{per_word:.2f} tokens a word, which is high: --tokenizer train may suit this text better"


def print_account(corpus: Corpus, out: Path) -> None:
    """What was read, and what of it is lost."""
    meta = corpus.meta
    unknown = meta["unknown_tokens"]
    counts = {f"row(s) with {reason}, left out": rows for reason, rows in meta["skipped_rows"].items()}
    counts["file(s) or folder(s) that are hidden or not text, left out"] = meta["skipped_files"]
    counts["file(s) that were named twice, read once"] = meta["repeated_files"]
    counts["document(s) that repeat another"] = meta["repeated_documents"]
    counts[f"token(s) unknown to the tokenizer ({unknown / meta['tokens']:.1%})"] = unknown
    print(f"{out}: {meta['documents']:,} documents, {meta['sentences']:,} sentences, {meta['tokens']:,} tokens")
    print(cli.show_counts(counts).removeprefix("; ") or "nothing was left out, repeated or unknown to the tokenizer")
    print(f"held out: {sum(stop - start for start, stop in meta['held_out']):,} tokens")


def main(argv: Sequence[str] | None = None) -> None:
    settings = Settings(**cli.parse(Settings, __doc__, argv))
    if not settings.out and len(settings.sources) > 1:
        raise UserError("name the corpus of several sources with --out")
    name = Path(settings.sources[0]).resolve().name.lstrip(".").split(".")[0]
    out = Path(settings.out or Path("corpora", name))
    corpus = prepare(settings, out)

    print_account(corpus, out)
    if corpus.meta["documents"] == 1 and corpus.meta["tokens"] > 1000 and not settings.split_on:
        note("the text is one document. If it holds many, add --overwrite --split-on line, blank-line or marker:TEXT")
    print(tokenizer_fit(corpus, settings))
    first = Rows(corpus, np.array([next(corpus.cut(0, len(corpus.tokens), 126, "doc"))])).row(0)
    print(f"the first sequence: {corpus.tokenizer.decode(first.tolist())}")


if __name__ == "__main__":
    cli.run(main)
