import gc
import os
import random
import subprocess
from pathlib import Path
from types import SimpleNamespace

import support.threads  # noqa: F401

import numpy as np
import pytest
import torch
import warm
from helpers import (
    CREATURES,
    ENDING,
    PATTERNS,
    ROOT,
    SMALL,
    FullStops,
    conllu,
    copy_of_plainbert,
    on_ranks,
    patterned_text,
    read_json,
    run,
    script,
    squad_file,
)
from hypothesis import settings

import data
import finetune
import train
from support import feed, sentences
from tools import compare
from tools.bench import race

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
os.environ["OMP_NUM_THREADS"] = "1"  # tests run side by side, and bit-for-bit results need one thread count
torch.set_num_threads(1)
# Where transformers copies an export's modelling file.
os.environ["HF_MODULES_CACHE"] = str(ROOT / ".pytest_cache" / os.environ.get("PYTEST_XDIST_WORKER", "modules"))
gc.set_threshold(100_000)  # the libraries' millions of objects make a full collection slow
for backend in (torch.cuda, torch.xpu, torch.mtia):  # manual_seed records its stack for each, and ours is deep
    backend.traceback = SimpleNamespace(format_stack=list)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available() and not item.config.option.setuponly:
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests/site"))
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)  # no test cuts the power


@pytest.fixture(autouse=True)
def batches_built_here(request, monkeypatch):
    """As they are off Linux, unless a test is marked. Forking this process costs more than a tiny run does."""
    if not request.node.get_closest_marker("workers") and not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr(feed, "sys", SimpleNamespace(platform="any other"))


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
        # A few patterns make every document, so each must pass for new, or only the longest could be held out.
        patch.setattr(data, "document_hashes", lambda tokens, documents: np.arange(len(documents) - 1))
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


@pytest.fixture(scope="session")
def papers_model(checkpoints, tmp_path_factory):
    """A very small checkpoint that says that it is one of the paper's, so finetune.py needs no extra for it."""
    stored = torch.load(checkpoints["mlm"], weights_only=True)
    path = tmp_path_factory.mktemp("papers") / "day5.pt"
    torch.save(stored | {"defaults": stored["defaults"] | {"is_papers": True}}, path)
    return path


@pytest.fixture
def prepare(corpus):
    def prepare(*arguments, **files):
        for name, content in files.items():
            Path(name.replace("_", ".")).write_bytes(content if isinstance(content, bytes) else content.encode())
        names = [name.replace("_", ".") for name in files]
        run(data.main, *names, *arguments, "--out out --overwrite --tokenizer", corpus)
        return data.Corpus("out")

    return prepare


@pytest.fixture
def pretrain(corpus):
    def pretrain(out, flags="--steps 12", ranks=1):
        arguments = (SMALL, "--data", corpus, "--out", out, flags)
        run(train.main, *arguments) if ranks == 1 else on_ranks(ranks, *arguments)
        return Path(out)

    return pretrain


@pytest.fixture
def at_step(monkeypatch):
    """Call `action(network)` before the given steps of this process, counted from 1 over all runs."""

    def at_step(steps, action):
        step, taken = train.train_step, []

        def hooked(network, *rest):
            taken.append(None)
            if len(taken) in steps:
                action(network)
            return step(network, *rest)

        monkeypatch.setattr(train, "train_step", hooked)

    return at_step


@pytest.fixture
def pets(tmp_path):
    """A custom task that one word decides."""
    rng = random.Random(0)
    (tmp_path / "pets").mkdir()
    for split, count in {"train": 96, "dev": 24, "test": 6}.items():
        rows = [(rng.choice(CREATURES[:3]), rng.choice(CREATURES[3:])) for _ in range(count)]
        lines = [f"the {pet} saw the {other}{ENDING[split]},{pet.title()}\n" for pet, other in rows]
        (tmp_path / "pets" / f"{split}.csv").write_text("text,label\n" + "".join(lines))
    return tmp_path / "pets"


@pytest.fixture(scope="session")
def glue(tmp_path_factory):
    """A few made-up rows of every GLUE task and of SQuAD, in the official layouts."""
    root, rng = tmp_path_factory.mktemp("glue"), random.Random(0)
    for task in map(finetune.TASKS.get, finetune.GLUE):
        (root / task.title).mkdir()
        columns = list(task.columns)
        labels = ("0", "1") if task.classes else ("0.4", "4.5")
        if task.name in ("mnli", "qnli", "rte"):
            labels = task.classes
        for split in ["train", "dev", "test"]:
            table = [columns] + [
                [*(patterned_text(rng, 1) for _ in columns[1:]), rng.choice(labels)] for _ in range(20)
            ]
            if task.name == "cola" and split != "test":  # which has no header
                table = [["source", label, "", sentence] for sentence, label in table[1:]]
            text = "".join("\t".join(row[:-1] if split == "test" else row) + "\n" for row in table)
            for ending in ["_matched", "_mismatched"] if task.name == "mnli" and split != "train" else [""]:
                (root / task.title / f"{split}{ending}.tsv").write_text(text)
    (root / "squad").mkdir()
    for split, count in {"train": 96, "dev": 12}.items():
        contexts = [patterned_text(rng, rng.randint(0, 2)) + " " + PATTERNS[0] for _ in range(count)]
        contexts = [text + ENDING[split] for text in contexts]
        questions = [(f"q{i}", "the cat had?", text, "12 kittens", text.index("12")) for i, text in enumerate(contexts)]
        (root / "squad" / f"{split}-v1.1.json").write_text(squad_file(questions))
    return root


@pytest.fixture
def checkout():
    """Commands of a copy of plainbert, and edits to it."""

    class Checkout:
        root = copy_of_plainbert()

        def run(self, command, *arguments, status=0):
            program = f"import runpy, sys; sys.path.insert(0, sys.argv.pop(1)); runpy.run_module({command!r}, "
            Path("launch.py").write_text(program + "run_name='__main__', alter_sys=True)")
            done = script("launch.py", self.root, *arguments)
            assert done.returncode == status, done.stderr
            return done.stdout + done.stderr

        def edit(self, name, old, new):
            text = (self.root / name).read_text()
            assert old in text
            (self.root / name).write_text(text.replace(old, new))

    return Checkout()


@pytest.fixture
def warm_processes(monkeypatch):
    """The processes that a tool starts skip the seconds of their imports."""
    for module in (compare.commands, race):
        monkeypatch.setattr(module, "subprocess", SimpleNamespace(Popen=warm.Popen, DEVNULL=subprocess.DEVNULL))
    monkeypatch.setattr(race, "multiprocessing", SimpleNamespace(get_context=lambda method: warm.CONTEXT))


@pytest.fixture
def in_process(monkeypatch):
    """A study's commands run in this process, and its pictures are left to the tests that look at them."""
    monkeypatch.setattr(compare.figures, "draw", lambda *arguments: {})
    mains = {data.__file__: data.main, train.__file__: train.main, finetune.__file__: finetune.main}

    def execute(stage, jobs, slots=1):
        for job in jobs:
            if not job.is_complete:
                mains[job.script](job.flags)

    monkeypatch.setattr(compare, "execute", execute)


@pytest.fixture(scope="session")
def bank(tmp_path_factory):
    """The folder of a made-up probe."""
    folder = tmp_path_factory.mktemp("treebank")
    (folder / "xx-ud-train.conllu").write_text(conllu(120))
    (folder / "xx-ud-dev.conllu").write_text(conllu(50))
    return folder


@pytest.fixture
def tune(checkpoints):
    def tune(*flags):
        run(finetune.main, "--ckpt", checkpoints["mlm"], "--out out --seeds 1 --epochs 1 --precision fp32", *flags)
        return read_json("out/results.json")

    return tune
