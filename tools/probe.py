"""What a frozen encoder knows of grammar, in seconds: python -m tools.probe --ckpt day5.pt --data my_treebank/

Two linear probes, for part of speech and for dependency relation, are fitted on a treebank's training words and
scored by their accuracy on its dev words.
"""

import random
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count, islice
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from extras import checkpoints
from extras.finetuning.kinds import NEXT_WORD, most_frequent_tagger
from extras.readers.conll import PLACE, ConllFile, fitting_runs
from extras.readers.splits import claim_of
from extras.readers.tables import Layout
from extras.readers.text import read_lines
from model import Encoder
from support import checkpoint, cli, identity, runtime, upgrade
from support.checkpoint import Checkpoint
from support.cli import UserError, note, option
from support.files import Record, check_ours, digest, make_folder, read_json, write_json
from support.tokenizer import Tokenizer, pad

__all__ = ["main"]

PROBES = {"pos": "Part of speech", "deprel": "Dependency relation"}
COLUMNS = 10
PENALTY = 1.0
BATCH_TOKENS = 4096
FORMAT = 1
STORED = "probe-{}.json"  # in a results folder, with a hash of the model and the data
Hits = dict[str, list[int]]  # for each probe, the words of each dev sentence that it got right


# A folder of CoNLL-U files (https://universaldependencies.org/format.html), as sentences to fit on and to score.


class Word(NamedTuple):
    form: str
    is_after_space: bool
    pos: str | None  # None where the file has _
    deprel: str | None  # the universal relation: nmod, for nmod:poss


Sentence = list[Word]


class Treebank(NamedTuple):
    train: list[Sentence]
    dev: list[Sentence]
    hash: str


def column(sentences: Sequence[Sentence], field: str) -> list[Any]:
    """That field of every word."""
    return [getattr(word, field) for sentence in sentences for word in sentence]


def read_treebank(folder: Path, max_train: int, encoding: str | None = None) -> Treebank:
    """Files count by train, dev or test in their names. Test stands in for a missing dev, and a fifth for both."""
    if not folder.exists():
        raise UserError(f"{folder} does not exist: give a folder of CoNLL-U files, as in Universal Dependencies")
    paths = sorted(folder.iterdir()) if folder.is_dir() else [folder]
    paths = [path for path in paths if re.fullmatch(r"[^.].*\.conllu(\.gz)?", path.name.lower()) or path == folder]
    if not paths:
        raise UserError(f"{folder} has no .conllu file")

    def named(split: str) -> list[Path]:
        return [path for path in paths if (claim := claim_of(path)) and claim.split == split]

    def sentences(files: list[Path]) -> list[Sentence]:
        return [sentence for path in files for sentence in read_sentences(path, encoding)]

    train_files = named("train")
    dev_files = named("dev") or named("test")
    if train_files and dev_files:
        train = sentences(train_files)
        dev = sentences(dev_files)
    else:
        note(f"{folder} has no train file with a dev or test file, so its last fifth is scored")
        everything = sentences(paths)
        train = everything[: len(everything) * 4 // 5]
        dev = everything[len(train) :]
    if len(train) > max_train:
        train = [train[number] for number in sorted(random.Random(0).sample(range(len(train)), max_train))]

    for name, part in {"fit on": train, "score": dev}.items():
        if set(column(part, "form")) <= {"_"}:
            raise UserError(f"{folder} has no words to {name}; some treebanks are published without their text")
        for probe, title in PROBES.items():
            if not any(column(part, probe)):
                raise UserError(f"{folder} has no {title.lower()} to {name}: that column holds only _")
    return Treebank(train, dev, digest(train, dev))


def read_sentences(path: Path, encoding: str | None) -> Iterator[Sentence]:
    file = ConllFile(path, Layout.numbered("\t", COLUMNS), is_numbered=True)
    for lines in file.sentences(word_lines(path, encoding)):
        sentence: Sentence = []
        joined_until = 0  # the last word of the multiword token at hand
        is_after_space = False
        for number, (place, form, _, pos, _, _, _, deprel, _, misc), multiword in lines:
            if int(place) != len(sentence) + 1:
                raise UserError(f"{path}, line {number}: word {place} stands where word {len(sentence) + 1} should")
            if multiword:
                joined_until = int(multiword[0].partition("-")[2])
            if multiword or int(place) > joined_until:
                has_space_after = "SpaceAfter=No" not in (multiword[-1] if multiword else misc).split("|")
            tags = [None if tag in ("_", "") else tag for tag in (pos.upper(), deprel.lower().partition(":")[0])]
            sentence.append(Word(unicodedata.normalize("NFC", form), is_after_space, *tags))
            is_after_space = has_space_after and int(place) >= joined_until
        yield sentence


def word_lines(path: Path, encoding: str | None) -> Iterator[tuple[int, str]]:
    """Without the empty lines, since the numbers say where a sentence starts."""
    for number, line in read_lines(path, encoding):
        fields = [field.strip() for field in line.strip().split("\t")]
        if len(fields) == COLUMNS and PLACE.fullmatch(fields[0]):
            yield number, "\t".join(fields)
        elif fields[0] and not fields[0].startswith("#"):
            raise UserError(f"{path}, line {number}: a CoNLL-U line has a word's number and 9 more fields, with tabs")


# A probe is a ridge regression from the last layer to each word's tag. It is solved in closed form, so it has no seed
# and no setting to tune. Shapes: W words, H hidden, C classes.


@torch.no_grad()
def features(encoder: Encoder, tokenizer: Tokenizer, sentences: Sequence[Sentence], length: int) -> Tensor:
    """(W, H): the mean of each word's pieces, or zeros if it has none. Each word is tokenized by itself."""
    texts = [f" {word.form}" if word.is_after_space else word.form for sentence in sentences for word in sentence]
    distinct = list(set(texts))
    pieces_of = dict(zip(distinct, tokenizer.encode(distinct), strict=True))
    encoded = (pieces_of[text] for text in texts)
    numbers = count()
    sequences = []  # each one's ids, and the number of the word that each piece belongs to
    for sentence in sentences:
        for words in fitting_runs(islice(encoded, len(sentence)), length - 2):
            owners = [number for word, number in zip(words, numbers, strict=False) for _ in word]
            sequences.append((tokenizer.join([piece for word in words for piece in word])[0], owners))
    sequences.sort(key=lambda sequence: len(sequence[0]))

    sums = torch.zeros(len(texts), encoder.config.hidden)
    pieces = torch.zeros(len(texts))
    while sequences:
        size = max(1, BATCH_TOKENS // len(sequences[-1][0]))
        batch = [sequences.pop() for _ in range(min(size, len(sequences)))]
        ids, mask = map(torch.from_numpy, pad([ids for ids, _ in batch], tokenizer.pad_id))
        hidden = encoder(ids.to(encoder.tokens.weight.device), mask).cpu()
        index = torch.tensor([number for _, owners in batch for number in owners], dtype=torch.int64)
        sums.index_add_(0, index, hidden[:, 1:-1][mask[:, 2:]])  # without the two special tokens
        pieces.index_add_(0, index, torch.ones(len(index)))
    return sums / pieces.clamp(min=1)[:, None]


def ridge(x: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """The weights (H, C) and the bias that fit 1 for a word's class and -1 for the others. The bias is free."""
    x = x.double()
    targets = 2 * F.one_hot(labels).double() - 1
    mean = x.mean(0)
    centred = x - mean
    gram = centred.T @ centred + PENALTY * torch.eye(x.size(1))
    weights = torch.linalg.solve(gram, centred.T @ targets)
    return weights, targets.mean(0) - mean @ weights


def probed_tags(train: Tensor, tags: Sequence[str | None], dev: Tensor) -> list[str]:
    classes = sorted(set(filter(None, tags)))
    labels = torch.tensor([classes.index(tag) for tag in tags if tag])
    weights, bias = ridge(train[[tag is not None for tag in tags]], labels)
    return [classes[number] for number in (dev.double() @ weights + bias).argmax(1).tolist()]


def floors(bank: Treebank) -> dict[str, Hits]:
    """With no encoder: the commonest tag for all words; and for each word, the tag that it has most often."""
    found: dict[str, Hits] = {"majority": {}, "frequent": {}}
    forms = column(bank.dev, "form")
    for probe in PROBES:
        pairs = zip(column(bank.train, "form"), column(bank.train, probe), strict=True)
        tag_of = most_frequent_tagger([(form, tag) for form, tag in pairs if tag])
        found["majority"][probe] = hits_of(bank.dev, probe, [tag_of(NEXT_WORD)] * len(forms))  # which is no word
        found["frequent"][probe] = hits_of(bank.dev, probe, list(map(tag_of, forms)))
    return found


# The command.


@dataclass(frozen=True)
class Settings:
    ckpt: tuple[str, ...] = option(cli.REQUIRED, "checkpoints, or Hugging Face folders or ids", cli.path, nargs="+")
    data: str = option(cli.REQUIRED, "a folder of CoNLL-U files, with train and dev in their names", cli.path)
    json: str | None = option(None, "also write the scores to this file", cli.path)
    out: str | None = option(None, "a results folder in which to keep one checkpoint's, for tools.compare", cli.path)
    from_scratch: bool = option(False, "the checkpoint's architecture and tokenizer, with fresh weights", bool)
    max_train: int = option(4000, "fit on a fixed random sample of this many sentences", cli.count)
    encoding: str | None = option(None, cli.ENCODING_HELP, cli.encoding)
    device: str = option("auto", "cpu, mps, cuda or cuda:N", runtime.device_name)


def hits_of(sentences: Sequence[Sentence], probe: str, guesses: Sequence[str]) -> list[int]:
    remaining = iter(guesses)
    return [sum(getattr(word, probe) == next(remaining) for word in sentence) for sentence in sentences]


def tagged_words(bank: Treebank) -> Hits:
    return {probe: [sum(map(bool, column([one], probe))) for one in bank.dev] for probe in PROBES}


def probe_hits(ckpt: Checkpoint, bank: Treebank, fresh: bool, device: torch.device) -> Hits:
    torch.manual_seed(runtime.seed_of(ckpt.settings.get("seed", 1), "weights"))
    encoder = checkpoints.encoder_of(ckpt, fresh).to(device).eval()
    tokenizer = Tokenizer(ckpt.tokenizer)
    length = ckpt.settings.get("seq_len") or min(ckpt.defaults.length, 512)  # it has learnt no later position
    train = features(encoder, tokenizer, bank.train, length)
    dev = features(encoder, tokenizer, bank.dev, length)
    if not (train.isfinite().all() and dev.isfinite().all()):
        raise UserError(f"the outputs of {ckpt.path or 'the model'} are not numbers, so it cannot be probed")
    return {probe: hits_of(bank.dev, probe, probed_tags(train, column(bank.train, probe), dev)) for probe in PROBES}


def accuracies(hits: Hits, bank: Treebank) -> dict[str, float]:
    words = tagged_words(bank)
    return {probe: 100 * sum(hits[probe]) / sum(words[probe]) for probe in PROBES}


def read_stored(path: Path) -> Record:
    return upgrade.result(read_json(path, FORMAT))


def identity_of(stored: Record) -> identity.Identity:
    return identity.Identity(stored["model"], {"--data": stored["data"]}, stored["code"])


def keep(folder: Path, name: str, bank: Treebank, fresh: bool, device: torch.device) -> Hits:
    """Probe a checkpoint into its results folder, unless that was done before."""
    ckpt = checkpoints.load(name)
    model = {"hash": ckpt.hash, "from_scratch": fresh}
    record = {"format": FORMAT, "model": model, "data": bank.hash, "code": identity.code_of("probe")}
    stored = {path: identity_of(read_stored(path)) for path in folder.glob(STORED.format("*"))}
    path = identity.place_for(identity_of(record), stored, folder / STORED.format(digest(record)[:12]))
    if path in stored:
        path.touch()  # a report shows the latest
        return read_stored(path)["hits"]
    make_folder(folder)
    hits = probe_hits(ckpt, bank, fresh, device)
    counts = {"words": tagged_words(bank), "hits": hits, **floors(bank)}
    write_json(path, record | {"checkpoint": name, **accuracies(hits, bank), **counts})
    return hits


def show(name: str, scores: dict[str, float]) -> None:
    print(*(f"{scores[probe]:{len(title)}.1f}" for probe, title in PROBES.items()), name, sep="  ")


def main(argv: Sequence[str] | None = None) -> None:
    settings = Settings(**cli.parse(Settings, __doc__, argv))
    if settings.out and len(settings.ckpt) > 1:
        raise UserError("--out keeps the scores of one checkpoint: for several, use --json")
    device = runtime.Runtime(settings.device).device
    bank = read_treebank(Path(settings.data), settings.max_train, settings.encoding)
    for name in settings.ckpt:  # so that a mistake shows before any work
        checkpoint.find(name)
    if settings.json:
        check_ours(Path(settings.json), r'(?s)\A\{\s*"format": \d+,\s*"models":', "--json")
        make_folder(Path(settings.json).parent)

    print(f"Accuracy on {len(bank.dev):,} sentences, fitted on {len(bank.train):,}")
    print(*PROBES.values(), sep="  ")
    models: list[Record] = []
    untrained: dict[Any, Record] = {}  # one for each shape and tokenizer
    for name in settings.ckpt:
        if settings.out:
            hits = keep(Path(settings.out), name, bank, settings.from_scratch, device)
        else:
            ckpt = checkpoints.load(name)
            hits = probe_hits(ckpt, bank, settings.from_scratch, device)
            shape = (ckpt.arch, ckpt.config, ckpt.tokenizer)
            if shape not in untrained and not settings.from_scratch:
                untrained[shape] = {"checkpoint": name, **accuracies(probe_hits(ckpt, bank, True, device), bank)}
        models.append({"checkpoint": name, **accuracies(hits, bank)})
        show(f"fresh weights, in the shape of {name}" if settings.from_scratch else name, models[-1])
    for scores in untrained.values():
        show(f"fresh weights, in the shape of {scores['checkpoint']}", scores)
    frequent = accuracies(floors(bank)["frequent"], bank)
    show("each word's most frequent tag, with no encoder", frequent)
    if settings.json:
        results = {"models": models, "fresh_weights": list(untrained.values()), "most_frequent_tag": frequent}
        write_json(Path(settings.json), {"format": FORMAT, **results})


if __name__ == "__main__":
    cli.run(main)
