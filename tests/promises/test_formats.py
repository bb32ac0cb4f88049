"""What a release stored must open in every later one. The files under fixtures/ are never written again."""

import shutil
from pathlib import Path

import big_store
import pytest
import torch
from helpers import ROOT, log_of, read_json, run, task_of

import data
import finetune
import train
from model import TokenClassifier
from support import checkpoint, results
from support.files import digest
from support.run_folder import Run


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
    last = checkpoint.read(Path(recipe, "last.pt"))
    network = TokenClassifier(checkpoint.encoder_of(last), 3).eval()
    checkpoint.load_weights(network, last.weights)
    ids = torch.tensor(expected["batch"])
    torch.testing.assert_close(network(ids, ids != 1)[0, :3], torch.tensor(expected[recipe]["logits"]))

    run(train.main, expected["train"], f"--recipe {recipe} --out {recipe}")
    assert [line["loss"] for line in log_of(recipe)] == pytest.approx(expected[recipe]["losses"], rel=1e-3)


@pytest.mark.parametrize("name", read_json(ROOT / "tests/fixtures/format-1/batches.json"))
def test_a_seed_and_a_step_give_the_releases_rows_and_corruption(expected, monkeypatch, name):
    corpus, settings = data.Corpus("corpus"), train.Settings(name, seq_len=16, batch_size=4, seed=3)
    task = task_of(settings, corpus.tokenizer)
    session = Run(settings, task, None, corpus.rows(16 - task.added_tokens), None, {})
    monkeypatch.setattr(train, "micro_batches", lambda run, batch, runtime: list(batch))
    batches = [train.build_step(session, None, step).parts for step in (0, 1, 1000)]
    assert digest([[field.tolist() for field in batch] for batch in batches]) == read_json("batches.json")[name]


def test_format_1_results_are_merged_and_reused(expected, capsys):
    stored = read_json("results/results.json")
    assert (
        results.merge(Path("results"), finetune.GLUE_NAMES) == stored
        and stored["tasks"]["custom"]["mean"] == expected["mean"]
    )
    run(finetune.main, expected["finetune"])
    assert capsys.readouterr().out.count("finished before") == 2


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
