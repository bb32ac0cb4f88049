import gzip
from pathlib import Path

import pytest
import torch
from helpers import conllu, read_json, refused, run
from sklearn.linear_model import RidgeClassifier

from extras import checkpoints as models
from support.cli import UserError
from support.tokenizer import Tokenizer
from tools import probe
from tools.probe import Word

SPANISH = """# sent_id = 1
# text = Voy al café, ya.
1	Voy	ir	VERB	_	_	0	root	_	_
2-3	al	_	_	_	_	_	_	_	_
2	a	a	ADP	_	_	4	case	_	_
3	el	el	DET	_	_	4	det	_	_
4	café	café	NOUN	_	_	1	obl:arg	_	SpaceAfter=No
4.1	voy	ir	VERB	_	_	_	_	1:conj	_
5	,	,	PUNCT	_	_	6	punct	_	_
6	10 000	_	_	_	_	1	nummod	_	_

1	#	#	SYM	_	_	0	root	_	_
"""
WORDS = [
    [
        Word("Voy", False, "VERB", "root"),
        Word("a", True, "ADP", "case"),
        Word("el", False, "DET", "det"),
        Word("café", True, "NOUN", "obl"),
        Word(",", False, "PUNCT", "punct"),
        Word("10 000", True, None, "nummod"),
    ],
    [Word("#", False, "SYM", "root")],
]


@pytest.fixture(scope="module")
def encoding(checkpoints):
    """An encoder and its tokenizer."""
    source = models.load(str(checkpoints["mlm"]))
    return models.encoder_of(source).eval(), Tokenizer(source.tokenizer)


@pytest.mark.parametrize(
    "saved",
    [
        SPANISH.encode(),
        SPANISH.replace("\n", "\r\n").encode("utf-8-sig"),
        SPANISH.encode("utf-16"),
        SPANISH.replace("é", "e\u0301").rstrip().encode(),
    ],
    ids=["clean", "Windows", "UTF-16", "decomposed"],
)
def test_words_are_read_without_ranges_empty_nodes_and_subtypes(saved):
    Path("a.conllu").write_bytes(saved)
    Path("a.conllu.gz").write_bytes(gzip.compress(saved))
    for name in ("a.conllu", "a.conllu.gz"):
        assert list(probe.read_sentences(Path(name), None)) == WORDS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (SPANISH.replace("\t", " "), "line 3: a CoNLL-U line"),
        (SPANISH.replace("5\t,", "7\t,"), "line 9: word 7 stands where word 5 should"),
        (SPANISH[:-10], "line 12"),
        ("", "no words"),
        ("1\t_\t_\tX\t_\t_\t0\troot\t_\t_\n", "published without their text"),
        ("1\ta\t_\tX\t_\t_\t_\t_\t_\t_\n", "no dependency relation"),
    ],
)
def test_a_bad_treebank_is_refused_by_its_cause(text, message):
    for name in ("train", "dev"):
        Path(f"{name}.conllu").write_text(text)
    with pytest.raises(UserError, match=message):
        probe.read_treebank(Path(), 10)


def test_dev_is_scored_or_else_test_or_else_the_last_fifth():
    for name, count in {"xx-ud-train": 20, "xx-ud-dev": 3, "xx-ud-test": 4}.items():
        Path(f"{name}.conllu").write_text(conllu(count))
    for sizes, gone in [((18, 3), "dev"), ((18, 4), "test"), ((16, 4), "train")]:
        bank = probe.read_treebank(Path(), max_train=18)
        assert (len(bank.train), len(bank.dev)) == sizes
        Path(f"xx-ud-{gone}.conllu").unlink()


@torch.no_grad()
def test_a_words_features_are_the_mean_of_its_pieces_in_its_own_sentence(encoding):
    encoder, tokenizer = encoding
    found = probe.features(encoder, tokenizer, WORDS, length=32)
    pieces = tokenizer.encode(["Voy", " a", "el", " café", ",", " 10 000"])
    ids = torch.tensor([tokenizer.join([piece for word in pieces for piece in word])[0]])
    hidden = encoder(ids, torch.ones_like(ids, dtype=torch.bool))[0, 1:-1]
    expected = torch.stack([word.mean(0) for word in hidden.split([len(word) for word in pieces])])
    torch.testing.assert_close(found[:6], expected)
    assert len(found) == 7 and probe.features(encoder, tokenizer, WORDS, length=5).any(1).all()  # none is cut off


@pytest.mark.parametrize("name", probe.PROBES)
def test_the_fit_equals_scikit_learns(encoding, bank, name):
    train, dev, _ = probe.read_treebank(bank, 4000)
    x, unseen = (probe.features(*encoding, sentences, 32) for sentences in (train, dev))
    tags = probe.column(train, name)
    theirs = RidgeClassifier(alpha=1.0).fit(x.double().numpy(), tags)
    weights, bias = probe.ridge(x, torch.tensor([list(theirs.classes_).index(tag) for tag in tags]))
    torch.testing.assert_close(weights.T, torch.from_numpy(theirs.coef_))
    torch.testing.assert_close(bias, torch.from_numpy(theirs.intercept_))
    assert probe.probed_tags(x, tags, unseen) == theirs.predict(unseen.double().numpy()).tolist()


def test_the_floors_need_no_encoder():
    def sentence(text):
        return [Word(word[0], True, word[1:], "root") for word in text.split()]

    bank = probe.Treebank([sentence("aX aX aY bY bY bY")], [sentence(word) for word in "aX aY bY cY cX".split()], "")
    floors = probe.floors(bank)
    assert floors["frequent"]["pos"] == [1, 0, 1, 1, 0] and floors["majority"]["pos"] == [0, 1, 1, 1, 0]
    assert probe.accuracies(floors["frequent"], bank) == {"pos": 60, "deprel": 100}


def test_json_replaces_only_earlier_scores(checkpoints, bank):
    Path("mine.json").write_text('{"models": []}')
    assert "no earlier output" in refused(probe.main, "--json mine.json --data", bank, "--ckpt", checkpoints["mlm"])
    for _ in range(2):
        run(probe.main, "--json scores.json --data", bank, "--ckpt", checkpoints["mlm"])


def test_the_command_is_deterministic_and_shows_fresh_weights(checkpoints, bank, capsys):
    for name in ("one", "two"):
        run(probe.main, "--ckpt", *checkpoints.values(), "--data", bank, f"--json {name}.json")
    found, shown = read_json("one.json"), capsys.readouterr().out
    assert found == read_json("two.json") and (len(found["models"]), len(found["fresh_weights"])) == (2, 1)
    assert "fresh weights" in shown and "most frequent tag" in shown and f"{found['models'][0]['pos']:.1f}" in shown
    assert "no .conllu file" in refused(probe.main, "--data . --ckpt", checkpoints["mlm"])
