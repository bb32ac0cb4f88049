import contextlib
import csv
import json
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import time
from itertools import pairwise
from pathlib import Path

import pytest
import torch
import warm

import data
from extras.huggingface import other_tokenizers
from extras.objectives import new_system
from extras.pretraining import command, steps
from objectives import Vocabulary
from support import hub, sentences
from support.cli import UserError
from support.runtime import Runtime

ROOT = Path(__file__).parents[1]

CREATURES = ["cat", "dog", "hen", "fox", "owl", "bee"]
ENDING = {"train": "", "dev": ".", "test": "!"}  # so that no split has another's text
PATTERNS = [
    "the cat had 12 kittens, and slept.",
    "dog barks at 3 postmen; they run!",
    "every hen lays (mostly) 7 eggs.",
    "fox saw the owl and the bee?",
]
CLEAN = "Mr. Dupr\u00e9 went to the caf\u00e9. It was\nshut!\n\nHe went home.\n"
JOINED = "Mr. Dupr\u00e9 went to the caf\u00e9. It was shut! He went home."
SMALL = "--size L2-H32-A2 --seq-len 32 --batch-size 8 --lr 1e-3 --precision fp32 --device cpu --log-every 1"


class FullStops(sentences.Splitter):
    """Every full stop ends a sentence. That is true of the patterns, and the GPU tests then need no nltk."""

    def __init__(self, texts):
        pass

    def ends_sentence(self, word, following):
        return True


def patterned_text(rng, count):
    """Within a sentence, any word gives away its neighbours."""
    return " ".join(rng.choice(PATTERNS) for _ in range(count))


def pairwise_grid(*axes):
    """Cases in which every value of each axis meets every value of each other axis, with the two longest axes first."""
    first, second, *others = map(list, axes)
    assert all(len(other) <= min(len(first), len(second)) for other in others) and len(others) <= 1
    return [
        (one, two, *(other[(i + j) % len(other)] for other in others))
        for i, one in enumerate(first)
        for j, two in enumerate(second)
    ]


def run(main, *arguments):
    """Call a command's main. Strings are split into words and paths are kept whole."""
    return main(words(*arguments))


def words(*arguments):
    return [
        word for argument in arguments for word in (argument.split() if isinstance(argument, str) else [str(argument)])
    ]


def refused(main, *arguments):
    """The one line that a command fails with."""
    with pytest.raises(UserError) as caught:
        run(main, *arguments)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def python(*arguments, **options):
    return subprocess.run([sys.executable, *words(*arguments)], capture_output=True, text=True, timeout=300, **options)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun_command(ranks, *arguments, script=ROOT / "train.py", launcher=""):
    """With no `launcher` flags it is the README's command."""
    flags = f"-m torch.distributed.run --nproc_per_node {ranks} {launcher}"
    return [sys.executable, *words(flags, script, *arguments)]


def torchrun(ranks, *arguments, **options):
    (done,) = warm.run_together(torchrun_command(ranks, *arguments, **options), [os.environ])
    assert done.returncode == 0 and "UserWarning" not in done.stderr, done.stderr
    return done.stdout + done.stderr


def script(*arguments, **environment):
    """As `python`, for a test that does not depend on what happens while torch is imported."""
    return warm.run_together([sys.executable, *words(*arguments)], [os.environ | environment])[0]


def on_ranks(ranks, *arguments, script=ROOT / "train.py"):
    """As `torchrun`, for a test that does not depend on the launcher."""
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
    places = [shared | {"RANK": rank, "LOCAL_RANK": rank} for rank in range(ranks)]
    environments = [os.environ | {name: str(value) for name, value in place.items()} for place in places]
    done = warm.run_together([sys.executable, *words(script, *arguments)], environments)
    for one in done:
        assert one.returncode == 0 and "UserWarning" not in one.stderr, one.stderr
    return "".join(one.stdout for one in done)


def resolved(given):
    return command.with_defaults(given)


def set_up(settings, corpus):
    return command.set_up(settings, data.Corpus(corpus), Runtime("cpu"))


def step_of(session, runtime, step, progress=0.0):
    return steps.build_step(session.system, session.sequences, session.seen, runtime, step, progress)


def mean_loss(system, network, batch):
    """Of a whole batch, with each head's logits and labels."""
    sums, outputs = system.loss_sums(network, system.pack(batch))
    return (torch.stack(sums) / torch.tensor(system.counts(batch))).sum(), outputs


def system_of(settings, tokenizer):
    vocab = Vocabulary.from_texts(tokenizer.texts(), tokenizer.mask_id)
    return new_system(settings, tokenizer, vocab)


def load(path):
    return torch.load(path, weights_only=True)


def assert_same_weights(first, second, tolerance=0.0):
    torch.testing.assert_close(load(first)["model"], load(second)["model"], atol=tolerance, rtol=0)


def read_json(path):
    return json.loads(Path(path).read_text())


def read_jsonl(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def log_of(folder):
    return read_jsonl(Path(folder) / "log.jsonl")


def untimed(log):
    return [{key: value for key, value in line.items() if "second" not in key} for line in log]


def pieces(corpus, offsets=None):
    offsets = corpus.documents if offsets is None else offsets
    return [corpus.tokenizer.decode(corpus.tokens[a:b].tolist()) for a, b in pairwise(offsets)]


def interrupt(network, number=signal.SIGTERM):
    os.kill(os.getpid(), number)


def days(folder):
    return {path.name: load(path)["step"] for path in sorted(folder.glob("day*.pt"))}


def from_hub(repo):
    try:
        return hub.fetch_model(repo, ["config.json", *other_tokenizers.FILES], "")
    except UserError as error:
        pytest.skip(f"needs the Hub: {error}")


def squad_file(questions, version="1.1"):
    """From (id, question, context, answer, answer_start) tuples."""
    paragraphs = [
        {"context": context, "qas": [{"id": id, "question": q, "answers": [{"text": text, "answer_start": start}]}]}
        for id, q, context, text, start in questions
    ]
    return json.dumps({"version": version, "data": [{"title": "", "paragraphs": paragraphs}]})


def conllu(count):
    """A word mostly decides its part of speech, and its place its relation."""
    rng, lines = random.Random(count), []
    for _ in range(count):
        for place, word in enumerate(patterned_text(rng, 1).split(), 1):
            pos = ["NOUN", "VERB", "DET", "NUM"][(len(word) + (rng.random() < 0.1)) % 4]
            lines.append(f"{place}\t{word}\t_\t{pos}\t_\t_\t0\t{['root', 'nsubj', 'obj'][place % 3]}\t_\t_")
        lines.append("")
    return "\n".join(lines)


def table(out):
    return {row["Pretraining"]: row for row in csv.DictReader(Path(out, "table1.csv").read_text().splitlines())}


def only(pattern):
    (path,) = Path().glob(pattern)
    return path


def copy_of_plainbert(folder="copy"):
    """A checkout to edit."""
    for name in ("support", "extras", "tools"):
        shutil.copytree(ROOT / name, Path(folder, name), ignore=shutil.ignore_patterns("__pycache__"))
    for path in ROOT.glob("*.py"):
        shutil.copy(path, folder)
    return Path(folder).resolve()


def is_alive(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


def wait_until(condition):
    deadline = time.monotonic() + 200
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.0005)


def rows(job, split="train"):
    """A job's examples as their texts and their label's name."""

    def named(label):
        return job.task.classes[label] if isinstance(label, int) else label

    return [(*filter(None, [one.text, one.text2]), named(one.label)) for one in job.examples[split]]


def labels(job):
    return [row[-1] for row in rows(job, "dev")]


def labelled(*cells):
    return "text\tlabel\n" + "".join(f"row {number}\t{cell}\n" for number, cell in enumerate(cells))
