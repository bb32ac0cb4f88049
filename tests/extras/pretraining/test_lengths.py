"""The fast recipe's steps: as many tokens on any corpus, in short sequences first."""

import random
from pathlib import Path

import pytest
import torch
from helpers import FullStops, assert_same_weights, load, log_of, on_ranks, patterned_text, read_json, run, set_up

import data
import train
from extras.objectives import SYSTEMS
from extras.pretraining import lengths, steps
from extras.pretraining.command import with_defaults
from support import files, sentences
from support.runtime import Runtime

CPU = Runtime("cpu", "fp32")
FAST = "--recipe fast --size L1-H16-A2 --days 1 --log-every 1 --data"


@pytest.fixture(scope="module")
def corpora(corpus, tmp_path_factory):
    """Of long documents, and of documents of one sentence."""
    root, rng = tmp_path_factory.mktemp("lengths"), random.Random(0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sentences, "Splitter", FullStops)
        for name, (documents, size) in {"long": (60, 150), "short": (900, 1)}.items():
            (root / "text.txt").write_text("\n".join(f"{n} {patterned_text(rng, size)}" for n in range(documents)))
            run(data.main, root / "text.txt", "--split-on line --tokenizer", corpus, "--out", root / name)
    return root


def step_at(folder, step, progress, **flags):
    session = set_up(with_defaults({"recipe": "fast", "size": "tiny", "data": str(folder)} | flags), folder)
    return steps.build_step(session.system, session.sequences, 0, CPU, step, progress, session.short)


def width(step):
    return max(micro.ids.size(1) for micro in step.micro_batches)


@pytest.mark.parametrize("name", ["long", "short"])
@pytest.mark.parametrize("progress", [0.0, 0.9])
def test_a_step_is_one_pass_over_about_4096_tokens(corpora, name, progress):
    step = step_at(corpora / name, 0, progress)
    assert step.tokens == pytest.approx(4096, rel=0.08) and len(step.micro_batches) == 1


@pytest.mark.parametrize("objective", ["shuffle_random", "mlm+repeated", *sorted(SYSTEMS.keys() - {"distill"})])
def test_every_objective_has_short_sequences_first_and_full_ones_last(corpora, objective):
    widths = [width(step_at(corpora / "long", 5, progress, objective=objective)) for progress in (0.69, 0.7)]
    assert widths[0] <= 72 and 200 < widths[1] <= 256


def test_a_long_run_leaves_them_sooner(corpora):
    assert [width(step_at(corpora / "long", step, 0.1)) > 64 for step in (999, 1000)] == [False, True]


def test_a_length_or_a_batch_size_that_is_typed_holds_for_every_step(corpora):
    assert 100 < width(step_at(corpora / "long", 0, 0.0, seq_len=128)) <= 128
    assert sum(len(micro.ids) for micro in step_at(corpora / "short", 0, 0.0, batch_size=5).micro_batches) == 5


def test_micro_batches_hold_every_sequence_once_and_about_as_many_tokens():
    lengths = torch.randint(3, 513, (200,), generator=torch.Generator().manual_seed(0))
    mine = lengths.argsort(descending=True)
    dealt = steps.by_tokens(mine, lengths, CPU)
    assert torch.cat(dealt).equal(mine) and all(abs(lengths[chosen].sum() - 4096) < 700 for chosen in dealt)


def test_a_run_resumes_bit_for_bit_across_the_change_and_is_continued_at_full_length(corpora):
    flags = (FAST, corpora / "long", "--steps 4")
    run(train.main, *flags, "--out whole")
    for stop in ["--exit-after 0.001s"] * 3 + [""]:
        run(train.main, *flags, "--out parts", stop)
    assert_same_weights("whole/day1.pt", "parts/day1.pt")
    assert load("whole/day1.pt")["defaults"]["length"] == 512

    on_ranks(2, *flags, "--out two")
    assert [line["loss"] for line in log_of("two")] == pytest.approx([one["loss"] for one in log_of("whole")], rel=1e-3)
    run(train.main, "--continue-from whole/day1.pt --steps 1 --out longer")
    assert load("longer/day1.pt")["settings"]["short_steps"] == 0


def test_a_run_that_began_with_no_schedule_keeps_its_steps(corpora, monkeypatch):
    flags = (FAST, corpora / "long", "--steps 2")
    with monkeypatch.context() as patch:
        patch.setattr(lengths, "defaults", lambda *arguments: {"batch_size": 3})
        run(train.main, *flags, "--out whole")
        run(train.main, *flags, "--exit-after 0.001s")
    (folder,) = Path("runs").iterdir()
    config, last = read_json(folder / "config.json"), load(folder / "last.pt")
    del config["settings"]["short_steps"], last["settings"]["short_steps"]
    files.write_json(folder / "config.json", config)
    torch.save(last, folder / "last.pt")
    run(train.main, *flags)
    assert_same_weights("whole/day1.pt", folder / "day1.pt")
