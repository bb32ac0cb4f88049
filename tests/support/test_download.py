"""A download that meets an outage or a kill, against a mock of the Hub."""

import os
import random
import signal
import sys
from pathlib import Path

import pytest
import warm
from helpers import ROOT, patterned_text, pieces, refused, run, words
from mock_hub import MockHub

import data
from extras import checkpoints as models
from support import hub
from tools import export

RNG = random.Random(0)
SHARDS = [[patterned_text(RNG, 3) for _ in range(60)] + [None] for _ in range(4)]
TEXTS = [text for shard in SHARDS for text in shard if text]


@pytest.fixture
def server(monkeypatch):
    """This process's clients are pointed at it, and do not wait between tries."""
    import datasets
    import huggingface_hub.file_download

    mock = MockHub(SHARDS)
    address = mock.environment["HF_ENDPOINT"]
    monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", address)
    file_address = address + "/{repo_id}/resolve/{revision}/{filename}"
    for module in (huggingface_hub.constants, huggingface_hub.file_download):  # old versions keep a copy in the second
        monkeypatch.setattr(module, "HUGGINGFACE_CO_URL_TEMPLATE", file_address, raising=False)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", os.path.abspath("cache"))
    monkeypatch.setattr(datasets.config, "HF_ENDPOINT", address)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", Path("cache").resolve())
    monkeypatch.setattr(hub, "answers", lambda: True)
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    huggingface_hub.HfFileSystem.clear_instance_cache()
    yield mock
    mock.shutdown()
    mock.server_close()
    huggingface_hub.HfFileSystem.clear_instance_cache()


def assert_whole():
    corpus = data.Corpus("out")
    assert pieces(corpus) == TEXTS and corpus.meta["skipped_rows"] == {"a null text": 4}


def test_a_wrong_column_is_refused_before_the_download(server, corpus):
    assert "no column 'body'" in refused(data.main, "me/books --text-column body --out out --tokenizer", corpus)
    assert not any("00001-of" in name for name in server.fetched)


def test_after_an_outage_the_same_command_fetches_only_what_it_lacks(server, corpus):
    server.fault = lambda path: "/resolve/" in path and "00002-of" in path and 503
    assert "Repeat the command" in refused(data.main, "me/books --out out --tokenizer", corpus)
    server.fault = lambda path: None
    server.fetched.clear()
    run(data.main, "me/books --out out --tokenizer", corpus)
    assert_whole()
    assert {name[:16] for name in server.fetched} & {"data/train-00001", "data/train-00002"} == {"data/train-00002"}


def test_a_killed_download_ends_as_the_unbroken_one(server):
    flags = "me/books --tokenizer train --vocab-size 300 --out"
    environment = os.environ | server.environment | {"HF_HOME": "home", "HF_HUB_CACHE": os.path.abspath("cache")}
    process = warm.Popen([sys.executable, *words(ROOT / "data.py", flags, "out")], env=environment)
    server.fault = lambda path: "/resolve/" in path and "00003-of" in path and process.kill()
    assert process.wait(120) == -signal.SIGKILL
    assert "did not finish" in refused(lambda _: data.Corpus("out"))

    server.fault = lambda path: None
    for out in ("out", "unbroken"):
        run(data.main, flags, out)
    assert_whole()
    assert data.Corpus("out").meta == data.Corpus("unbroken").meta


def test_a_gated_data_set_names_the_login(server, corpus):
    server.fault = lambda path: "/resolve/" in path and 401
    assert "hf auth login" in refused(data.main, "me/books --out out --tokenizer", corpus)
    assert not Path("out").exists()


def test_what_is_fetched_unasked_is_pinned(server, corpus, monkeypatch):
    asked = []
    server.fault = asked.append
    assert next(hub.DataSet("wikimedia/wikipedia", None).rows())["text"]
    assert any(hub.REVISIONS["wikimedia/wikipedia"] in path for path in asked) and not any("main" in p for p in asked)

    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda repo, revision, **options: revision or "latest")
    for repo in ("nyu-mll/glue", "rajpurkar/squad"):
        assert len(hub.fetch_data(repo, "", "").name) == 40
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda repo, name, revision, **options: f"{revision}/{name}")
    assert len(hub.fetch_model("FacebookAI/roberta-base", ["file"], "").name) == 40
    assert hub.fetch_model("me/mine", ["file"], "").name == "None"


def test_a_model_comes_from_a_mirror_that_serves_no_listing_and_then_from_the_cache(server, checkpoints, monkeypatch):
    run(export.main, checkpoints["mlm"], "exported")
    server.files = {path.name: path.read_bytes() for path in Path("exported").iterdir()}
    server.fault = lambda path: path.endswith("/vocab.txt") and 503
    assert "could not get me/model" in refused(export.main, "me/model other")
    server.fault = lambda path: Path(path).name not in server.files and 404  # with none of the Hub's own headers
    assert models.load("me/model").hash == models.load("exported").hash
    monkeypatch.setattr(hub, "answers", lambda: False)
    assert models.load("me/model").hash == models.load("exported").hash
    assert "cannot be reached" in refused(export.main, "me/other other")
