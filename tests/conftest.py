import os
import random

import pytest
import torch
from helpers import CREATURES, PATTERNS, patterned_text, squad_file
from hypothesis import settings

import data
import finetune
import train
from support import benchmarks, sentences

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
os.environ["OMP_NUM_THREADS"] = "1"  # tests run side by side, and bit-for-bit results need one thread count
torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available() and not item.config.option.setuponly:
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class FullStops(sentences.Splitter):
    """Every full stop ends a sentence. That is true of the patterns, and the GPU tests then need no nltk."""

    def __init__(self, texts):
        pass

    def ends_sentence(self, word, following):
        return True


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """The folder of a prepared corpus of patterned documents of very unequal length."""
    folder = tmp_path_factory.mktemp("corpus")
    rng = random.Random(0)
    documents = [patterned_text(rng, rng.choice([1, 1, 2, 3, 9])) for _ in range(400)]
    (folder / "text.txt").write_text("\n".join(documents))
    settings = data.Settings((str(folder / "text.txt"),), tokenizer="train", split_on="line")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sentences, "Splitter", FullStops)
        return data.prepare(settings, folder / "patterns").folder


@pytest.fixture(scope="session")
def checkpoints(corpus, tmp_path_factory):
    """For each of two objectives, a very small checkpoint."""
    paths = {}
    for objective in ("mlm", "shuffle_random"):
        out = tmp_path_factory.mktemp(objective)
        flags = f"--objective {objective} --size L2-H32-A2 --seq-len 32 --batch-size 8 --steps 10 --lr 1e-3"
        train.main([*flags.split(), "--data", str(corpus), "--out", str(out)])
        paths[objective] = out / "day5.pt"
    return paths


@pytest.fixture
def pets(tmp_path):
    """A custom task that one word decides."""
    rng = random.Random(0)
    (tmp_path / "pets").mkdir()
    for split, count in {"train": 96, "dev": 24, "test": 6}.items():
        rows = [(rng.choice(CREATURES[:3]), rng.choice(CREATURES[3:])) for _ in range(count)]
        lines = [f"the {pet} saw the {other},{pet.title()}\n" for pet, other in rows]
        (tmp_path / "pets" / f"{split}.csv").write_text("text,label\n" + "".join(lines))
    return tmp_path / "pets"


@pytest.fixture(scope="session")
def glue(tmp_path_factory):
    """A few made-up rows of every GLUE task and of SQuAD, in the official layouts."""
    root, rng = tmp_path_factory.mktemp("glue"), random.Random(0)
    for name, task in finetune.TASKS.items():
        if name in ("squad", "custom"):
            continue
        layout = benchmarks.LAYOUTS[name]
        (root / layout.folder).mkdir()
        labels = task.classes if name in ("mnli", "qnli", "rte") else ("0", "1") if task.classes else ("0.4", "4.5")
        for split in ["train", "dev", "test"]:
            table = [[names[0] for names in (*layout.texts, layout.label)]]
            table += [[*(patterned_text(rng, 1) for _ in layout.texts), rng.choice(labels)] for _ in range(20)]
            text = "".join("\t".join(row[:-1] if split == "test" else row) + "\n" for row in table)
            for ending in ["_matched", "_mismatched"] if name == "mnli" and split != "train" else [""]:
                (root / layout.folder / f"{split}{ending}.tsv").write_text(text)
    (root / "squad").mkdir()
    for split, count in {"train": 96, "dev": 12}.items():
        contexts = [patterned_text(rng, rng.randint(0, 2)) + " " + PATTERNS[0] for _ in range(count)]
        questions = [(f"q{i}", "the cat had?", text, "12 kittens", text.index("12")) for i, text in enumerate(contexts)]
        (root / "squad" / f"{split}-v1.1.json").write_text(squad_file(questions))
    return root
