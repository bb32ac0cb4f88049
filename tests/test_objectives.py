import math

import pytest
import torch
import torch.nn.functional as F
from helpers import from_hub
from hypothesis import given
from hypothesis import strategies as st

import objectives
from extras.huggingface import other_tokenizers
from objectives import FIRST_CHARS, IGNORE, OBJECTIVES, STOP_WORDS, TOKEN_TYPES, Vocabulary, loss_sum, predict
from support import tokenizer as tokenizers

PAD, SEP, UNUSED, MASK = 1, 2, 300, 999  # as in RoBERTa, the mask is the last id
TEXTS = [None] * 3 + [f"{'abc7!'[i % 5]}{i}" for i in range(3, 999)] + [None]
TEXTS[UNUSED], TEXTS[7] = None, " the"
VOCAB = Vocabulary.from_texts(TEXTS, MASK)

each_objective = pytest.mark.parametrize("name", OBJECTIVES)
token_rows = st.lists(st.lists(st.sampled_from([SEP, 5, 5, 6, 7, 8, 500, 998]), max_size=40), min_size=1, max_size=5)
seeds = st.integers(0, 2**32)


def pad(rows):
    width = max(map(len, rows))
    return torch.tensor([[0, *row, SEP] + [PAD] * (width - len(row)) for row in rows])


def distinct_rows(count, length):
    return pad([list(range(400, 400 + length))]).repeat(count, 1)


def corrupt(name, ids, seed=0, *rate):
    return OBJECTIVES[name].corrupt(ids, VOCAB, torch.Generator().manual_seed(seed), *rate)


@each_objective
@given(token_rows, seeds)
def test_pure_and_blind_to_padding(name, rows, seed):
    ids = pad(rows)
    before, state = ids.clone(), torch.get_rng_state()
    corrupted, labels = corrupt(name, ids, seed)
    assert torch.equal(ids, before) and torch.equal(torch.get_rng_state(), state)

    wider, wider_labels = corrupt(name, F.pad(ids, (0, 17), value=PAD), seed)
    assert torch.equal(wider, F.pad(corrupted, (0, 17), value=PAD))
    assert torch.equal(wider_labels, F.pad(labels, (0, 17), value=IGNORE))


@each_objective
@given(token_rows, seeds, st.floats(0.01, 1))
def test_labels_say_what_happened(name, rows, seed, share):
    ids = pad(rows)
    corrupted, labels = corrupt(name, ids, seed, share * OBJECTIVES[name].max_rate)
    text, scored, changed = ids > SEP, labels != IGNORE, corrupted != ids
    assert not (changed | scored)[~text].any()
    if name in ("shuffle", "random", "shuffle_random"):
        assert torch.equal(scored, text)
        assert torch.equal(labels > 0, changed)
    elif name == "mlm":
        assert torch.equal(labels[scored], ids[scored]) and not changed[~scored].any()
    else:
        assert torch.equal(scored, corrupted == MASK) and torch.equal(scored, changed)
        classes = (VOCAB.token_type == 0).long() if name == "stop_word" else getattr(VOCAB, name)
        assert torch.equal(labels[scored], classes[ids[scored]])


@given(token_rows, seeds, st.floats(0.01, 1))
def test_a_shuffle_keeps_each_rows_tokens(rows, seed, rate):
    ids = pad(rows)
    assert torch.equal(corrupt("shuffle", ids, seed, rate)[0].sort().values, ids.sort().values)


@given(seeds, st.integers(2, 60))
def test_shuffled_tokens_come_from_shuffled_places(seed, length):
    ids = distinct_rows(1, length)
    corrupted, labels = corrupt("shuffle_random", ids, seed, 0.3)
    assert sorted(corrupted[labels == 1].tolist()) == ids[labels == 1].tolist()


@each_objective
@given(st.integers(20, 500), seeds)
def test_each_long_row_has_its_rate_to_within_a_token(name, length, seed):
    labels = corrupt(name, distinct_rows(3, length), seed)[1]
    if name == "shuffle_random":
        assert ((labels == 1).sum(1) - 0.1 * length).abs().max() <= 1
        assert ((labels == 2).sum(1) - 0.1 * length).abs().max() <= 1.2
    else:
        chosen = labels == 1 if name in ("shuffle", "random") else labels != IGNORE
        assert (chosen.sum(1) - 0.15 * length).abs().max() <= 1


@each_objective
@pytest.mark.parametrize("length", [1, 2, 3, 7, 12])
def test_rates_hold_on_short_rows_and_at_each_position(name, length):
    labels = corrupt(name, distinct_rows(30_000, length))[1][:, 1:-1]
    can_shuffle = length > 1
    expected = {
        "shuffle": [(labels == 1, 0.15 * can_shuffle)],
        "random": [(labels == 1, 0.15)],
        "shuffle_random": [(labels == 1, 0.1 * can_shuffle), (labels == 2, 0.1)],
    }
    for chosen, rate in expected.get(name, [(labels != IGNORE, 0.15)]):
        assert chosen.float().mean(0).tolist() == pytest.approx([rate] * length, abs=0.007)


def test_mlm_masks_replaces_and_keeps_80_10_10():
    ids = distinct_rows(1000, 200)
    corrupted, labels = corrupt("mlm", ids)
    now, before = corrupted[labels != IGNORE], ids[labels != IGNORE]
    assert (now == MASK).float().mean() == pytest.approx(0.8, abs=0.01)
    assert (now == before).float().mean() == pytest.approx(0.1, abs=0.01)


@pytest.mark.parametrize("name", ["mlm", "random", "shuffle_random"])
def test_every_other_text_id_is_drawn_and_nothing_else(name):
    corrupted, _ = corrupt(name, torch.full((2000, 200), 5), 0, 0.5)
    drawn = set(corrupted.unique().tolist()) - ({MASK} if name == "mlm" else set())
    assert drawn == set(range(3, 999)) - {UNUSED}


@each_objective
def test_nothing_to_score_gives_a_loss_of_zero(name):
    labels = corrupt(name, pad([[], []]))[1]
    logits = torch.randn(2, 2, OBJECTIVES[name].outputs or 1000, requires_grad=True)
    loss = loss_sum(logits, labels)
    loss.backward()
    assert loss == 0 and not logits.grad.any()


@each_objective
def test_the_loss_of_a_row_is_the_papers_equation(name):
    labels = corrupt(name, F.pad(distinct_rows(1, 40), (0, 5), value=PAD))[1]
    logits = torch.randn(*labels.shape, OBJECTIVES[name].outputs or 1000, generator=torch.Generator().manual_seed(0))
    terms = []
    for x, y in zip(logits[0].tolist(), labels[0].tolist(), strict=True):
        if y != IGNORE and name in ("shuffle", "random", "stop_word"):  # equation 1
            p = 1 / (1 + math.exp(-x[0]))
            terms.append(y * math.log(p) + (1 - y) * math.log(1 - p))
        elif y != IGNORE:  # equation 2
            total = sum(map(math.exp, x))
            terms.append(sum((j == y) * math.log(math.exp(x_j) / total) for j, x_j in enumerate(x)))
    assert len(terms) == (6 if name in ("mlm", "token_type", "first_char", "stop_word") else 40)
    assert loss_sum(logits, labels) / len(terms) == pytest.approx(-sum(terms) / len(terms), rel=1e-5)


def test_predict():
    assert predict(torch.tensor([[-0.1], [0.1]])).tolist() == [0, 1]
    assert predict(torch.tensor([[0.0, 1.0, 2.0]])).tolist() == [2]


@pytest.mark.parametrize(
    ("text", "kind", "first"),
    [
        *((cat, "content", "c") for cat in ("cat", " cat", " Cat")),
        (" The", "stop word", "t"),
        ("'s", "stop word", "punctuation"),
        ("'t", "stop word", "punctuation"),
        ("ing", "content", "i"),
        (" 1984", "digit", "digit"),
        ("3rd", "content", "digit"),
        ("...", "punctuation", "punctuation"),
        (" \u201c", "punctuation", "punctuation"),
        ("\ufffd", "content", "other"),
        ("\u00e9t\u00e9", "content", "other"),
        (" ", "content", "other"),
    ],
)
def test_token_classes(text, kind, first):
    vocab = Vocabulary.from_texts([text], 0)
    assert (TOKEN_TYPES[vocab.token_type[0]], FIRST_CHARS[vocab.first_char[0]]) == (kind, first)


def test_the_papers_class_numbers_and_stop_words():
    assert [FIRST_CHARS[i] for i in (0, 25, 26, 27, 28)] == ["a", "z", "digit", "punctuation", "other"]
    assert len(STOP_WORDS) == 179
    assert all(hasattr(objectives, name) for name in objectives.__all__)


def test_robertas_special_and_unused_ids_are_not_text():
    tokenizer = other_tokenizers.load(from_hub(tokenizers.ROBERTA))
    vocab = Vocabulary.from_texts(tokenizer.texts(), tokenizer.mask_id)
    assert vocab.mask_id == 50_264
    assert vocab.text_ids.tolist() == list(range(4, 50_260))
