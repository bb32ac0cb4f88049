"""--continue-from and --final-rate: what changes over a run, and from one run to the next."""

import itertools
from pathlib import Path

import pytest
import torch
from helpers import (
    SMALL,
    assert_same_weights,
    load,
    log_of,
    on_ranks,
    only,
    read_json,
    refused,
    resolved,
    run,
    set_up,
    step_of,
)

import data
import train
from objectives import IGNORE
from support.runtime import Runtime
from tools import export

RECORD_BATCHES = """
import os, sys, train

from extras.objectives.base import PaperSystem

def recording(system, rows, numbers, rng, progress=None, build=PaperSystem.batch):
    batch = build(system, rows, numbers, rng, progress or 0.0)
    if progress is not None:  # or else it is no step's
        with open(f"rank{os.environ['RANK']}.txt", "a") as file:
            file.write(f"{system.rate(progress)} {hash(tuple(batch.ids.flatten().tolist()))}\\n")
    return batch

PaperSystem.batch = recording
train.main(sys.argv[1:])
"""


@pytest.fixture
def drawn(monkeypatch):
    """A function that gives the rows of the first steps of a run. They are drawn in another process."""
    for_step = data.Rows.for_step

    def recording(rows, step, *rest):
        numbers = for_step(rows, step, *rest)
        Path(f"step{step}.txt").write_text(" ".join(map(str, numbers)))
        return numbers

    monkeypatch.setattr(data.Rows, "for_step", recording)
    return lambda steps: [int(word) for step in range(steps) for word in Path(f"step{step}.txt").read_text().split()]


def test_no_row_comes_again_before_the_corpus_is_used_up(pretrain, corpus, drawn):
    count = len(data.Corpus(corpus).rows(32, "doc"))
    pretrain("first", "--steps 11")
    rows = drawn(11)
    run(train.main, "--continue-from first/day5.pt --steps 7 --batch-size 5 --out second")
    rows += drawn(7)
    run(train.main, "--continue-from second/last.pt --steps 10 --batch-size 60 --out third")
    rows += drawn(10)
    assert len(rows) > count and sorted(rows[:count]) == list(range(count))
    assert log_of("third")[-1]["epoch"] == pytest.approx(len(rows) / count)


@pytest.mark.parametrize("case", ["mlm --recipe fast", "mlm+repeated"])
def test_a_continued_run_keeps_the_settings_and_its_held_out_loss_goes_on_falling(pretrain, case):
    first = pretrain("first", f"--objective {case} --steps 30 --seed 5")
    run(train.main, "--continue-from first/day5.pt --steps 30")
    second = Path("runs/first-continued")
    was, now = (read_json(folder / "config.json")["settings"] for folder in (first, second))
    assert {key for key in was if was[key] != now[key]} == {"out", "continue_from", "precision", "device"}
    losses = [line["val_loss"] for line in [log_of(first)[-1], *log_of(second)] if "val_loss" in line]
    assert len(losses) == 6 and losses == sorted(losses, reverse=True)


def test_a_short_extension_gets_a_lower_peak_unless_one_is_given(pretrain):
    pretrain("first", "--steps 20")
    for out, flags, peak in [("a", "--steps 5", 2.5e-4), ("b", "--steps 40", 1e-3), ("c", "--steps 5 --lr 2e-3", 2e-3)]:
        run(train.main, "--continue-from first/day5.pt --out", out, flags)
        assert max(line["lr"] for line in log_of(out)) == pytest.approx(peak, rel=0.02)


def test_the_optimizer_goes_on_too_where_last_pt_has_it(pretrain, capsys):
    pretrain("first", "--steps 10 --recipe fast")
    for name, adam_steps in {"last": 12, "day5": 12, "day4": 2}.items():
        run(train.main, f"--continue-from first/{name}.pt --steps 2 --out {name}")
        assert load(f"{name}/last.pt")["resume"]["optimizer"]["adam"][0]["step"] == adam_steps
        assert ("starts afresh" in capsys.readouterr().err) == (name == "day4")
    assert_same_weights("last/day5.pt", "day5/day5.pt")


def test_a_continued_run_resumes(pretrain):
    pretrain("first")
    for flags in ("--out whole", "--out parts --exit-after 0.001s", "--out parts"):
        run(train.main, "--continue-from first/day5.pt --steps 6", flags)
    assert_same_weights("whole/day5.pt", "parts/day5.pt")
    assert "another --continue-from" in refused(train.main, "--continue-from first/day4.pt --steps 6 --out parts")


@pytest.mark.parametrize(("name", "has_copy"), [("last.pt", True), ("runs/first/last.pt", True), ("last.pt", False)])
def test_the_same_command_resumes_though_last_pt_has_moved_on(pretrain, name, has_copy):
    pretrain("runs/first", "--steps 12 --exit-after 0.001s")
    run(train.main, "--continue-from runs/first/last.pt --steps 6 --out whole")
    run(train.main, f"--continue-from {name} --steps 6 --exit-after 0.001s")
    if has_copy:
        pretrain("runs/first", "--steps 12")
    else:
        only("runs/first-continued/started-from-*.pt").unlink()
    for _ in range(2):
        run(train.main, f"--continue-from {name} --steps 6")
    assert sorted(path.name for path in Path("runs").iterdir()) == ["first", "first-continued"]
    assert_same_weights("whole/day5.pt", "runs/first-continued/day5.pt")


def test_a_run_with_init_resumes_and_logs_step_0_once(pretrain):
    pretrain("runs/first", "--steps 2")
    for flags in ("--exit-after 0.001s", ""):
        folder = pretrain("runs/second", f"--steps 3 --init last.pt {flags}")
    assert [line["step"] for line in log_of(folder)] == [0, 1, 2, 3]
    assert log_of(folder)[0]["val_loss"] == log_of("runs/first")[-1]["val_loss"]


def test_a_refused_run_leaves_no_copy_of_its_first_weights(pretrain, corpus):
    pretrain("first", "--steps 2")
    pretrain("other", "--steps 3")
    Path("other/last.pt").rename("kept.pt")
    before = sorted(Path("other").iterdir())
    assert "no last.pt" in refused(train.main, SMALL, "--steps 2 --init first/last.pt --out other --data", corpus)
    assert sorted(Path("other").iterdir()) == before


def test_a_fine_tuned_or_exported_model_cannot_be_continued(tune, pets, checkpoints):
    tune("--task custom --data pets --save-best")
    run(export.main, checkpoints["mlm"], "exported")
    for name in (only("out/*/*/*/best.pt"), "exported"):
        assert "needs a day file or the last.pt" in refused(train.main, "--continue-from", name)


def test_what_would_change_the_network_or_the_order_of_rows_is_refused(checkpoints, corpus):
    Path("other.txt").write_text("Some other text. " * 400)
    run(data.main, "other.txt --tokenizer", corpus)
    for flags, message in {
        "--objective shuffle": "keeps --objective mlm",
        "--seed 2": "keeps --seed 1",
        "--seq-len 16": "keeps --seq-len 32",
        "--size tiny": "leave --size out",
        "--data corpora/other": "another corpus",
    }.items():
        assert message in refused(train.main, "--steps 2 --continue-from", checkpoints["mlm"], flags)


def test_init_says_what_it_leaves_and_both_it_and_a_refusal_point_to_continuing(pretrain, corpus, capsys):
    pretrain("first", "--steps 2 --recipe fast")
    longer = refused(train.main, SMALL, "--steps 3 --recipe fast --out first --data", corpus)
    assert "--continue-from first/last.pt" in longer and "--init" not in longer
    pretrain("again", "--steps 2 --init first/day5.pt")
    notes = capsys.readouterr().err
    assert "replays the sequences" in notes and "uses --recipe paper" in notes and "--continue-from" in notes
    pretrain("other", "--steps 2 --init first/day5.pt --seed 2 --recipe fast")
    assert "only the weights" not in capsys.readouterr().err


# --final-rate


@pytest.mark.parametrize(
    ("given", "rates"),
    [
        ({"objective": "token_type"}, [0.15, 0.3, 0.45]),
        ({"objective": "mlm", "rate": 0.75}, [0.75, 0.6, 0.45]),
        ({"objective": "repeated+mlm"}, [0.15, 0.3, 0.45]),
        ({"objective": "mlm_whole_word"}, [0.15, 0.3, 0.45]),
    ],
)
def test_the_rate_moves_in_a_line(corpus, given, rates):
    given |= {"data": str(corpus), "size": "L1-H8-A1", "seq_len": 32, "batch_size": 400, "final_rate": 0.45}
    session = set_up(resolved(given), corpus)
    for progress, rate in zip([0, 0.5, 1], rates, strict=True):
        step = step_of(session, Runtime("cpu"), 0, progress)
        assert step.n_scored.view(-1)[-1] / (step.tokens - 2 * 400) == pytest.approx(rate, abs=0.02)
    held_out = session.held_out.labels.view(session.held_out.ids.numel(), -1)[:, -1]
    assert (held_out != IGNORE).sum() / session.held_out.mask.sum() == pytest.approx(rates[0], rel=0.25)


def test_by_the_clock_all_ranks_have_one_rate(corpus):
    Path("record.py").write_text(RECORD_BATCHES)
    flags = "--objective mlm --rate 0.5 --final-rate 0.1 --days 1 --day-length 1s --out run --data"
    on_ranks(2, SMALL, flags, corpus, script=Path("record.py"))
    steps = load("run/day1.pt")["step"]
    first, second = (Path(f"rank{rank}.txt").read_text().splitlines()[:steps] for rank in (0, 1))
    rates = [float(line.split()[0]) for line in first]
    assert first == second and rates[0] == 0.5 and all(0.1 <= b <= a for a, b in itertools.pairwise(rates))


def test_by_steps_it_resumes_bit_for_bit_and_is_continued_at_its_final_rate(pretrain):
    flags = "--objective mlm --steps 6 --rate 0.5"
    pretrain("parts", f"{flags} --final-rate 0.1 --exit-after 0.001s")
    parts, whole = (pretrain(out, f"{flags} --final-rate 0.1") for out in ("parts", "whole"))
    assert_same_weights(parts / "day5.pt", whole / "day5.pt")
    moving, fixed = (torch.tensor([line["loss"] for line in log_of(one)]) for one in (whole, pretrain("fixed", flags)))
    assert (moving == fixed).tolist() == [True] + 5 * [False]
    run(train.main, "--continue-from whole/day5.pt --steps 1 --out more")
    settings = read_json("more/config.json")["settings"]
    assert (settings["rate"], settings["final_rate"]) == (0.1, None)
