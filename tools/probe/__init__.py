"""What a frozen encoder knows of grammar, in seconds: python -m tools.probe --ckpt day5.pt --data my_treebank/

Two linear probes, for part of speech and for dependency relation, are fitted on a treebank's training words and
scored by their accuracy on its dev words.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from support import cli, code
from support.cli import UserError, option
from support.corpus.tokenizer import Tokenizer
from support.devices import choose_device, device_name
from support.files import digest, make_folder, read_json, write_json
from support.runtime import seed_of
from support.weights import pretrained
from support.weights.checkpoint import Checkpoint, encoder_of
from tools.probe import fit, treebank
from tools.probe.treebank import PROBES, Treebank

__all__ = ["main"]

FORMAT = 1
STORED = "probe-{}.json"  # in a results folder, with a hash of the model and the data
Hits = dict[str, list[int]]  # for each probe, the words of each dev sentence that it got right


@dataclass(frozen=True)
class Settings:
    ckpt: tuple[str, ...] = option(cli.REQUIRED, "checkpoints, or Hugging Face folders or ids", cli.path, nargs="+")
    data: str = option(cli.REQUIRED, "a folder of CoNLL-U files, with train and dev in their names", cli.path)
    json: str | None = option(None, "also write the scores to this file", cli.path)
    out: str | None = option(None, "a results folder in which to keep one checkpoint's, for tools.compare", cli.path)
    from_scratch: bool = option(False, "the checkpoint's architecture and tokenizer, with fresh weights", bool)
    max_train: int = option(4000, "fit on a fixed random sample of this many sentences", cli.count)
    encoding: str | None = option(None, "of the files that are not Unicode, such as cp1252", cli.encoding)
    device: str = option("auto", "cpu, mps, cuda or cuda:N", device_name)


def hits_of(sentences: Sequence[treebank.Sentence], probe: str, guesses: Sequence[str]) -> list[int]:
    remaining = iter(guesses)
    return [sum(getattr(word, probe) == next(remaining) for word in sentence) for sentence in sentences]


def tagged_words(bank: Treebank) -> Hits:
    return {probe: [sum(getattr(word, probe) is not None for word in one) for one in bank.dev] for probe in PROBES}


def probe_hits(source: Checkpoint, bank: Treebank, fresh: bool, device: torch.device) -> Hits:
    torch.manual_seed(seed_of(source.settings.get("seed", 1), "weights"))
    encoder = encoder_of(source, fresh).to(device).eval()
    tokenizer = Tokenizer(source.tokenizer)
    length = min(source.settings.get("seq_len", 512), source.config.max_length)  # it has learnt no later position
    train = fit.features(encoder, tokenizer, bank.train, length)
    dev = fit.features(encoder, tokenizer, bank.dev, length)
    if not (train.isfinite().all() and dev.isfinite().all()):
        raise UserError(f"the outputs of {source.path or 'the model'} are not numbers, so it cannot be probed")
    hits = {}
    for probe in PROBES:
        tags = [getattr(word, probe) for word in fit.words_of(bank.train)]
        hits[probe] = hits_of(bank.dev, probe, fit.probed_tags(train, tags, dev))
    return hits


def floors(bank: Treebank) -> dict[str, Hits]:
    count = sum(map(len, bank.dev))
    return {
        "majority": {probe: hits_of(bank.dev, probe, count * [fit.majority_tag(bank, probe)]) for probe in PROBES},
        "frequent": {probe: hits_of(bank.dev, probe, fit.frequent_tags(bank, probe)) for probe in PROBES},
    }


def accuracies(hits: Hits, bank: Treebank) -> dict[str, float]:
    words = tagged_words(bank)
    return {probe: 100 * sum(hits[probe]) / sum(words[probe]) for probe in PROBES}


def keep(folder: Path, name: str, bank: Treebank, fresh: bool, device: torch.device) -> Hits:
    """Probe a checkpoint into its results folder, unless that was done before."""
    source = pretrained.load(name)
    about = {"format": FORMAT, "model": {"hash": source.hash, "from_scratch": fresh}, "data": bank.hash}
    path = folder / STORED.format(digest(about)[:12])
    if path.exists():
        path.touch()  # a report shows the latest
        return read_json(path, FORMAT)["hits"]
    make_folder(folder)
    hits = probe_hits(source, bank, fresh, device)
    counts = {"words": tagged_words(bank), "hits": hits, **floors(bank)}
    write_json(path, about | {"checkpoint": name, "code": code.of("probe"), **accuracies(hits, bank), **counts})
    return hits


def show(name: str, scores: dict[str, float]) -> None:
    print(*(f"{scores[probe]:{len(title)}.1f}" for probe, title in PROBES.items()), name, sep="  ")


def main(argv: Sequence[str] | None = None) -> None:
    settings = Settings(**cli.parse(Settings, __doc__, argv))
    if settings.out and len(settings.ckpt) > 1:
        raise UserError("--out keeps the scores of one checkpoint: for several, use --json")
    device = choose_device(settings.device)
    bank = treebank.read(Path(settings.data), settings.max_train, settings.encoding)
    for name in settings.ckpt:  # so that a mistake shows before any work
        pretrained.find(name)
    if settings.json:
        make_folder(Path(settings.json).parent)

    print(f"Accuracy on {len(bank.dev):,} sentences, fitted on {len(bank.train):,}")
    print(*PROBES.values(), sep="  ")
    models: list[dict[str, Any]] = []
    untrained: dict[Any, dict[str, Any]] = {}  # one for each shape and tokenizer
    for name in settings.ckpt:
        if settings.out:
            hits = keep(Path(settings.out), name, bank, settings.from_scratch, device)
        else:
            source = pretrained.load(name)
            hits = probe_hits(source, bank, settings.from_scratch, device)
            shape = (source.arch, source.config, source.tokenizer)
            if shape not in untrained and not settings.from_scratch:
                untrained[shape] = {"checkpoint": name, **accuracies(probe_hits(source, bank, True, device), bank)}
        models.append({"checkpoint": name, **accuracies(hits, bank)})
        show(f"fresh weights, in the shape of {name}" if settings.from_scratch else name, models[-1])
    for scores in untrained.values():
        show(f"fresh weights, in the shape of {scores['checkpoint']}", scores)
    frequent = accuracies(floors(bank)["frequent"], bank)
    show("each word's most frequent tag, with no encoder", frequent)
    if settings.json:
        results = {"models": models, "fresh_weights": list(untrained.values()), "most_frequent_tag": frequent}
        write_json(Path(settings.json), {"format": FORMAT, **results})
