"""A folder of CoNLL-U files (https://universaldependencies.org/format.html), as sentences to fit on and to score."""

import random
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from support.cli import UserError, note
from support.files import digest
from support.text import read_lines

PROBES = {"pos": "Part of speech", "deprel": "Dependency relation"}
COLUMNS = 10
WORD_ID = re.compile(r"(?P<first>\d+)(?:-(?P<last>\d+)|(?P<empty>\.\d+))?")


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


def read(folder: Path, max_train: int, encoding: str | None = None) -> Treebank:
    """Files count by train, dev or test in their names. Test stands in for a missing dev, and a fifth for both."""
    if not folder.exists():
        raise UserError(
            f"{folder} does not exist: give a folder of CoNLL-U files, such as a Universal Dependencies one"
        )
    paths = sorted(folder.iterdir()) if folder.is_dir() else [folder]
    paths = [path for path in paths if re.fullmatch(r"[^.].*\.conllu(\.gz)?", path.name.lower()) or path == folder]
    if not paths:
        raise UserError(f"{folder} has no .conllu file")

    def named(*splits: str) -> list[Path]:
        return [path for path in paths if set(splits) & set(re.findall("[a-z]+", path.name.lower()))]

    def sentences(files: list[Path]) -> list[Sentence]:
        return [sentence for path in files for sentence in read_sentences(path, encoding)]

    train_files = named("train")
    dev_files = [path for path in named("dev", "valid", "validation") or named("test") if path not in train_files]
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
        words = [word for sentence in part for word in sentence]
        if all(word.form == "_" for word in words):
            raise UserError(f"{folder} has no words to {name}; some treebanks are published without their text")
        for probe, title in PROBES.items():
            if not any(getattr(word, probe) for word in words):
                raise UserError(f"{folder} has no {title.lower()} to {name}: that column holds only _")
    return Treebank(train, dev, digest(train, dev))


def read_sentences(path: Path, encoding: str | None) -> Iterator[Sentence]:
    """A line such as 3-4 says that two words are written as one, and a line such as 8.1 is no word."""
    sentence: Sentence = []
    joined_until = 0  # the last word of the multiword token at hand
    space_after_joined = True
    is_after_space = False
    for number, line in read_lines(path, encoding):
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        fields = [field.strip() for field in line.strip().split("\t")]
        id = WORD_ID.fullmatch(fields[0])
        if len(fields) != COLUMNS or not id:
            raise UserError(f"{path}, line {number}: a CoNLL-U line has a word's number and 9 more fields, with tabs")
        _, form, _, pos, _, _, _, deprel, _, misc = fields
        if id["empty"]:
            continue
        place = int(id["first"])
        if place == 1 and sentence:
            yield sentence
            sentence = []
            joined_until = 0
            is_after_space = False
        if place != len(sentence) + 1:
            raise UserError(f"{path}, line {number}: word {place} stands where word {len(sentence) + 1} should")

        has_space_after = "SpaceAfter=No" not in misc.split("|")
        if id["last"]:
            joined_until = int(id["last"])
            space_after_joined = has_space_after
            continue
        tags = [None if tag in ("_", "") else tag for tag in (pos.upper(), deprel.lower().partition(":")[0])]
        sentence.append(Word(unicodedata.normalize("NFC", form), is_after_space, *tags))
        if place <= joined_until:
            has_space_after = place == joined_until and space_after_joined
        is_after_space = has_space_after
    if sentence:
        yield sentence
