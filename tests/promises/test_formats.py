"""What a release stored must open in every later one. The files under fixtures/ are never written again."""

import shlex
import shutil
from pathlib import Path

import big_store
import pytest
import torch
from helpers import ROOT, log_of, read_json, run, system_of, table

import data
import finetune
import train
from extras import checkpoints as models
from extras.pretraining import steps
from extras.pretraining.settings import Settings
from model import TokenClassifier
from objectives import OBJECTIVES
from support import checkpoint, results
from support.files import digest
from support.runtime import Runtime
from tools import compare


@pytest.fixture
def expected():
    shutil.copytree(ROOT / "tests/fixtures/format-1", ".", dirs_exist_ok=True)
    return read_json("expected.json")


def test_a_format_1_corpus(expected):
    corpus = data.Corpus("corpus")
    rows = corpus.rows(16, "full")
    assert rows.batch(rows.for_step(3, 2, seed=1)).tolist() == expected["batch"]
    assert corpus.tokenizer.decode(rows.row(0).tolist()) == expected["text"]


@pytest.mark.parametrize("recipe", ["paper", "fast"])
def test_a_format_1_run_gives_its_outputs_and_resumes(expected, recipe):
    last = models.read(Path(recipe, "last.pt"))
    network = TokenClassifier(models.encoder_of(last), 3).eval()
    checkpoint.load_weights(network, last.weights)
    ids = torch.tensor(expected["batch"])
    torch.testing.assert_close(network(ids, ids != 1)[0, :3], torch.tensor(expected[recipe]["logits"]))

    run(train.main, expected["train"], f"--recipe {recipe} --out {recipe}")
    assert [line["loss"] for line in log_of(recipe)] == pytest.approx(expected[recipe]["losses"], rel=1e-3)


@pytest.mark.parametrize("name", read_json(ROOT / "tests/fixtures/format-1/batches.json"))
def test_a_seed_and_a_step_give_the_releases_rows_and_corruption(expected, monkeypatch, name):
    corpus, settings = data.Corpus("corpus"), Settings(name, seq_len=16, batch_size=4, seed=3)
    system = system_of(settings, corpus.tokenizer)
    sequences, cpu, batches = corpus.rows(system.length), Runtime("cpu"), []
    monkeypatch.setattr(train, "deal", lambda batch, settings, runtime: batches.append(batch) or [])
    builders = [lambda step: steps.build_step(system, sequences, 0, cpu, step, 0.0)]
    if name in OBJECTIVES:
        builders.append(lambda step: train.build_step(settings, sequences, system.vocab, cpu, step))
    for build in builders:
        batches.clear()
        for step in (0, 1, 1000):
            build(step)
        assert digest([[field.tolist() for field in batch] for batch in batches]) == read_json("batches.json")[name]


def is_within(stored, merged):
    """Whether all that was stored is still there. The code is now named, where it was a hash."""
    if isinstance(stored, dict):
        return all(key == "code" or is_within(value, merged[key]) for key, value in stored.items())
    if isinstance(stored, list):
        return all(is_within(one, other) for one, other in zip(stored, merged, strict=True))
    return stored == merged


def test_format_1_results_are_merged_whole(expected):
    stored = read_json("results/results.json")
    assert is_within(stored, results.merge(Path("results"), finetune.GLUE))
    assert stored["tasks"]["custom"]["mean"] == expected["mean"]


# What each release really wrote: a corpus, runs that were stopped after one step, results and a study.


@pytest.fixture(params=sorted(path.name for path in (ROOT / "tests/fixtures/releases").iterdir()))
def release(request, in_process):
    shutil.copytree(ROOT / "tests/fixtures/releases" / request.param, ".", dirs_exist_ok=True)
    return read_json("expected.json")


def test_a_releases_runs_resume_by_their_commands_and_end_as_they_would_have(release):
    for out, command in release["train"].items():
        run(train.main, command)
        assert [line["loss"] for line in log_of(out)] == pytest.approx(release["losses"][out], rel=1e-3)
        assert models.read(Path(out, "day1.pt")).pretraining.step == 4


def test_a_releases_checkpoints_get_the_defaults_of_their_recipe(release):
    fast, paper = (models.read(Path(name, "last.pt")).defaults for name in ("fast", "paper"))
    assert (fast.length, fast.pooling, fast.lr) == (16, "mean", 1.5e-3)
    assert fast.init_fast_lr == read_json("fast/config.json")["settings"]["lr"] / 5
    assert (paper.length, paper.pooling, paper.init_fast_lr, paper.init_lr) == (16, "cls", None, None)


def test_a_releases_results_stay_in_results_json_when_its_command_is_repeated(release):
    stored = read_json("results/results.json")["tasks"]["custom"]
    run(finetune.main, release["finetune"])
    merged = read_json("results/results.json")
    (kept,) = [
        job for job in [*merged["tasks"].values(), *merged.get("others", [])] if job["folder"] == stored["folder"]
    ]
    assert is_within(stored, kept)


def test_a_releases_study_reports_its_scores_and_is_added_to_without_retraining(release):
    stored = table("study")
    run(compare.main, "--report-only --out study")
    assert {name: row["Custom"] for name, row in table("study").items()} == {
        name: row["Custom"] for name, row in stored.items()
    }
    assert "| L1-H4-A1 | mlm | +" in Path("study/report.md").read_text()  # its gain over no pretraining
    written = {path: path.read_bytes() for path in Path("study").rglob("*.pt")}
    compare.main([*shlex.split(release["compare"]), "--objectives", "mlm", "shuffle"])
    assert all(path.read_bytes() == content for path, content in written.items())
    assert [name.partition(",")[0] for name in table("study")][:2] == ["mlm", "shuffle"]


def test_a_releases_export_opens_with_its_weights_and_defaults():
    release = ROOT / "tests/fixtures/releases/0725df2"
    exported, original = (models.load(str(release / name)) for name in ("exported", "own/last.pt"))
    assert exported.defaults == original.defaults and exported.head.kind == "mlm"
    assert all(weight.equal(original.weights[name]) for name, weight in exported.weights.items())


def test_offsets_past_2_to_the_31_and_ids_past_65535():
    tokens = 2_700_000_000
    big_store.write(Path("big"), tokens, sentence_length=100_000)
    corpus = data.Corpus("big")
    rows = corpus.rows(100_002)
    assert rows.index[-1].tolist() == [tokens - 100_000, tokens]
    assert rows.row(len(rows) - 1)[-4001:-1].tolist() == list(range(65_000, 69_000))

    Path("words.txt").write_text("w69000 w3 w66000. " * 50)
    run(data.main, "words.txt --tokenizer big")
    assert data.Corpus("corpora/words").tokens[:3].tolist() == [69_000, 3, 66_000]
    run(
        train.main,
        "--data corpora/words --objective mlm --size L1-H8-A1 --seq-len 16 --batch-size 2 --steps 1 --out run",
    )
    assert log_of("run")[-1]["tokens"] > 0
