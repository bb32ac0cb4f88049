"""Rates and invariants of the corruptions and pairs in extras/."""

import json
import random
from collections import Counter
from itertools import groupby, pairwise
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import refused, run, system_of
from hypothesis import given
from hypothesis import strategies as st
from test_objectives import MASK, PAD, SEP, TEXTS, VOCAB, distinct_rows, pad, seeds, token_rows

import data
import train
from extras.huggingface import other_tokenizers
from extras.objectives import bart, words
from extras.pretraining.settings import Settings
from objectives import IGNORE, Vocabulary
from support import tokenizer as tokenizers

WORDS = words.Words.from_texts([text and ("a" if i % 3 else " a") for i, text in enumerate(TEXTS)])  # 3 ids a word
MASKERS = pytest.mark.parametrize("masker", [words.whole_word, words.span])
NOISES = {
    "mask": lambda ids, rng, rate: bart.mask_tokens(ids, VOCAB, rng, rate),
    "delete": lambda ids, rng, rate: bart.delete_tokens(ids, VOCAB, PAD, rng, rate),
    "infill": lambda ids, rng, rate: bart.infill(ids, VOCAB, PAD, rng, rate),
    "permute": lambda ids, rng, rate: bart.permute_sentences(ids, (ids % 5 == 0) & (ids > 0), VOCAB, rng),
    "rotate": lambda ids, rng, rate: bart.rotate(ids, VOCAB, rng),
}
rates = st.floats(0.01, 0.5)


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def runs_of(row):
    return [len(list(group)) for value, group in groupby(row) if value]


# Whole words and spans.


@MASKERS
@given(token_rows, seeds, rates)
def test_words_are_chosen_whole_and_padding_changes_nothing(masker, rows, seed, rate):
    ids = pad(rows)
    corrupted, labels = masker(ids, VOCAB, WORDS, seeded(seed), rate)
    scored, masked = labels != IGNORE, corrupted == MASK
    assert torch.equal(ids, pad(rows)) and torch.equal(torch.where(scored, labels, corrupted), ids)
    assert not scored[ids <= SEP].any()
    continues = (ids > SEP) & (ids.roll(1, 1) > SEP) & (ids % 3 != 0)
    assert all(torch.equal(marks[continues], marks.roll(1, 1)[continues]) for marks in (scored, masked))
    wider = masker(F.pad(ids, (0, 9), value=PAD), VOCAB, WORDS, seeded(seed), rate)[0]
    assert torch.equal(wider, F.pad(corrupted, (0, 9), value=PAD))


@MASKERS
@pytest.mark.parametrize("length", [1, 7, 200])
def test_word_masking_has_mlms_rates(masker, length):
    ids = distinct_rows(2000 if length == 200 else 30_000, length)
    corrupted, labels = masker(ids, VOCAB, WORDS, seeded())
    now, before = corrupted[labels != IGNORE], ids[labels != IGNORE]
    assert len(now) / len(ids) / length == pytest.approx(0.15, abs=0.006)
    assert [(now == MASK).float().mean(), (now == before).float().mean()] == pytest.approx([0.8, 0.1], abs=0.02)


def test_span_lengths_are_geometric_and_at_most_ten_words():
    chosen = words.span(torch.full((100, 6000), 6), VOCAB, WORDS, seeded())[1] != IGNORE
    lengths = Counter(length for row in chosen.tolist() for length in runs_of(row))
    assert max(lengths) == 10
    expected = [0.2 * 0.8**k / (1 - 0.8**10) for k in range(10)]
    assert [lengths[k + 1] / lengths.total() for k in range(10)] == pytest.approx(expected, abs=0.008)
    assert chosen.view(100, 4, -1).float().mean((0, 2)).tolist() == pytest.approx([0.15] * 4, abs=0.01)


def words_of(tokenizer, text):
    ids = torch.tensor([tokenizer.join(tokenizer.encode([text])[0])[0]])
    vocab = Vocabulary.from_texts(tokenizer.texts(), tokenizer.mask_id)
    edges = [*words.Words.from_texts(tokenizer.texts()).starts(ids, vocab)[0].nonzero()[:, 0].tolist(), -1]
    return [tokenizer.decode(ids[0, a:b].tolist()).strip() for a, b in pairwise(edges)], ids.size(1) - 2


@pytest.mark.parametrize("kind", ["train", "train-unigram", "wordpiece"])
def test_each_kind_of_tokenizer_gives_the_same_words(kind):
    pieces = "[PAD] [UNK] [CLS] [SEP] [MASK] l ' é ##té ( 18 ##57 ) , in ##fini ##ment do ##ux ."
    Path("vocab.txt").write_text("\n".join(pieces.split()), encoding="utf-8")
    if kind == "wordpiece":
        Path("tokenizer_config.json").write_text('{"do_lower_case": false}')
        tokenizer = other_tokenizers.load("vocab.txt")
    else:
        train_it = tokenizers.train if kind == "train" else other_tokenizers.train_unigram
        tokenizer = train_it(["le chat dort, finement et sans doute."] * 9, 300)
    found, tokens = words_of(tokenizer, "l'été (1857), infiniment doux.")
    assert found == "l ' été ( 1857 ) , infiniment doux .".split() and tokens > len(found) + 3


@given(st.text(st.characters(categories="LNPS", exclude_characters="\u2581"), max_size=20))
def test_the_unigram_tokenizer_loses_nothing_and_text_stays_text(text):
    tokenizer = other_tokenizers.train_unigram(["a <mask> b </s> <0x41> c<pad>"] * 20, 400)
    text += "x <mask> </s><0x41>"
    (ids,) = tokenizer.encode([text])
    assert tokenizer.decode(ids) == text and min(ids) >= len(tokenizers.ROLES)


def test_french_in_latin_1_with_a_unigram_tokenizer():
    text = "Elle était là, près du café. Il s'est précipité, naïf et gêné, vers la fenêtre; elles riaient doucement.\n"
    Path("book.txt").write_text(text * 50, encoding="latin-1")
    run(data.main, "book.txt --encoding latin-1 --tokenizer train-unigram --vocab-size 320")
    found, tokens = words_of(data.Corpus("corpora/book").tokenizer, "Elle s'était précipitée, naïvement.")
    assert found == "Elle s ' était précipitée , naïvement .".split() and tokens > len(found)


# BART's corruptions.


@pytest.mark.parametrize("name", NOISES)
@given(token_rows, seeds, rates)
def test_noise_is_pure_keeps_special_tokens_and_lengthens_no_row(name, rows, seed, rate):
    ids, state = pad(rows), torch.get_rng_state()
    corrupted = NOISES[name](ids, seeded(seed), rate)
    assert torch.equal(ids, pad(rows)) and torch.equal(torch.get_rng_state(), state)
    assert torch.equal(
        NOISES[name](F.pad(ids, (0, 9), value=PAD), seeded(seed), rate), F.pad(corrupted, (0, 9), value=PAD)
    )
    for before, after in zip(ids.tolist(), corrupted.tolist(), strict=True):
        before, after = before[: len(before) - before.count(PAD)], after[: len(after) - after.count(PAD)]
        assert len(after) <= len(before) and (after[0], after[-1], after.count(SEP)) == (0, SEP, before.count(SEP))
        if name in ("permute", "rotate"):
            assert sorted(after) == sorted(before)
        else:
            left = iter(before)
            assert all(token in left for token in after if token != MASK)  # a subsequence


@pytest.mark.parametrize("name", ["mask", "delete", "infill"])
@pytest.mark.parametrize("length", [4, 200])
def test_noise_removes_its_rate_of_tokens(name, length):
    corrupted = NOISES[name](distinct_rows(40_000 // length, length), seeded(), 0.3)
    assert ((corrupted >= 400) & (corrupted != MASK)).sum() / 40_000 == pytest.approx(0.7, abs=0.005)
    assert (corrupted == MASK).any() == (name != "delete")


def test_each_infilled_mask_stands_for_a_poisson_number_of_tokens():
    lengths = Counter()
    for row in NOISES["infill"](distinct_rows(500, 590), seeded(), 0.5).tolist():
        row = [399, *row[1 : row.index(SEP)], 990]
        assert all(b == a + 1 or MASK in (a, b) for a, b in pairwise(row))
        lengths.update(row[i + 1] - row[i - 1] - 1 for i in range(len(row)) if row[i] == MASK)
    expected = [0.0498, 0.1494, 0.2240, 0.2240, 0.1680, 0.1008, 0.0504]
    assert [lengths[k] / lengths.total() for k in range(7)] == pytest.approx(expected, abs=0.008)


def test_every_order_of_sentences_and_every_rotation_is_as_likely():
    ids = pad([[403, 404, 405, 406, 410]]).repeat(6000, 1)
    orders = Counter(map(tuple, NOISES["permute"](ids, seeded(), 0)[:, 1:-1].tolist()))
    assert all(order[order.index(403) + 1] == 404 and order[order.index(405) + 1] == 406 for order in orders)
    assert list(orders.values()) == pytest.approx([1000] * 6, rel=0.1)
    turns, text = Counter(map(tuple, NOISES["rotate"](ids, seeded(), 0)[:, 1:-1].tolist())), ids[0, 1:-1].tolist()
    assert turns == pytest.approx({tuple(text[i:] + text[:i]): 1200 for i in range(5)}, rel=0.1)


# Pairs and sentences, on a corpus in which each word is there once.


@pytest.fixture(scope="module")
def numbered(tmp_path_factory):
    """Word d3w17 is the 17th of document 3."""
    folder, rng, documents = tmp_path_factory.mktemp("numbered"), random.Random(0), []
    for d in range(60):
        numbers = iter(range(999))
        sizes = rng.choices([1, 3, 5, 8], k=rng.choice([1, 4, 20]))
        documents.append(" ".join(" ".join(f"d{d}w{next(numbers)}" for _ in range(size)) + " !" for size in sizes))
    (folder / "text.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in documents))
    vocab = sorted(set(" ".join(documents).split()))
    (folder / "vocab.txt").write_text("\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *vocab]))
    run(data.main, folder / "text.jsonl", "--tokenizer", folder / "vocab.txt", "--out", folder / "corpus")
    return data.Corpus(folder / "corpus")


def pairs_of(corpus, name, seed, count):
    """For each row: its words, the two segments' words and the label."""
    system = system_of(Settings(name, seq_len=32), corpus.tokenizer)
    rows = corpus.rows(system.length)
    numbers = rows.for_step(0, count, seed)
    batch = system.batch(rows, numbers, seeded(seed))
    assert batch.ids.size(1) <= 32 and (batch.pair_labels[:, 1:] == IGNORE).all()
    names = {index: name for name, index in corpus.tokenizer.backend.get_vocab().items()}
    for i, ids in enumerate(torch.where(batch.labels == IGNORE, batch.ids, batch.labels)):
        first, second = ([names[x] for x in ids[batch.mask[i] & (batch.segments[i] == s)].tolist()] for s in (0, 1))
        assert (first[0], first[-1], second[-1]) == ("[CLS]", "[SEP]", "[SEP]")
        yield [names[x] for x in rows.row(numbers[i])[1:-1]], first[1:-1], second[:-1], int(batch.pair_labels[i, 0])


@pytest.mark.parametrize("name", ["mlm_nsp", "mlm_sop"])
@given(seeds)
def test_a_pairs_label_says_what_it_is(numbered, name, seed):
    for row, first, second, label in pairs_of(numbered, name, seed, 8):
        if label == 0:
            assert first + second == row
        elif name == "mlm_sop":
            assert second + first == row
        else:
            documents = {word.partition("w")[0] for word in second} - {"!"}
            assert first == row[: len(first)] and len(documents) <= 1 and row[0].partition("w")[0] not in documents
        assert first and second and (row.count("!") == 1 or first[-1] == second[-1] == "!")


@pytest.mark.parametrize("name", ["mlm_nsp", "mlm_sop"])
def test_half_the_pairs_are_changed_and_length_does_not_tell(numbered, name):
    pairs = [(label, len(second)) for _, _, second, label in pairs_of(numbered, name, 0, 3000)]
    assert sum(label for label, _ in pairs) / 3000 == pytest.approx(0.5, abs=0.03)
    assert abs(torch.corrcoef(torch.tensor(pairs).T.float())[0, 1]) < 0.1


@pytest.mark.parametrize("kind", ["doc", "full"])
def test_bart_permutes_the_corpuss_own_sentences(numbered, kind):
    system = system_of(Settings("bart", corruptions=("permute",)), numbered.tokenizer)
    batch = system.batch(numbered.rows(64, kind), range(20), seeded())
    assert not torch.equal(batch.ids, batch.original)
    for pair in zip(batch.ids, batch.original, strict=True):
        after, before = (numbered.tokenizer.decode(ids[ids > 4].tolist()).split("!") for ids in pair)
        assert sorted(map(str.strip, after)) == sorted(map(str.strip, before))


def test_corpora_that_give_no_pairs_are_refused(corpus):
    Path("one.txt").write_text("A single document goes on. " * 200)
    run(data.main, "one.txt --tokenizer train")
    flags = "--objective mlm_nsp --size L1-H8-A1 --seq-len 16 --batch-size 2 --steps 1 --data"
    assert "--split-on" in refused(train.main, flags, "corpora/one")
    assert "--rows full" in refused(train.main, flags, corpus, "--rows full")
    assert "--seq-len is at least 6" in refused(train.main, flags, corpus, "--seq-len 5")
