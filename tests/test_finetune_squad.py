import random
import re

import numpy as np
import pytest
from helpers import from_hub
from hypothesis import given
from hypothesis import strategies as st

import finetune
from extras.huggingface import other_tokenizers
from support import sources
from support import tokenizer as tokenizers
from support.examples import Example

SPANS = finetune.Spans()


@pytest.fixture(scope="module", params=["trained", tokenizers.ROBERTA, "google/bert_uncased_L-2_H-128_A-2"])
def tokenizer(request, corpus):
    return other_tokenizers.load(corpus if request.param == "trained" else from_hub(request.param))


def question(context, answer, text="Where?"):
    return Example("q", text, context, [(context.index(answer), answer)])


def decode_gold(examples, windows):
    logits = [np.zeros((len(window.ids), 2)) for window in windows]
    for window, both in zip(windows, logits, strict=True):
        both[window.target, (0, 1)] = 1
    return SPANS.predictions(examples, windows, logits)


@pytest.mark.parametrize("lead", ["", " ", "   ", "\n"])
def test_gold_positions_decode_to_the_answer(tokenizer, lead):
    answers = ["Paris", "is  big", "big", "\U0001f600", "caf\u00e9", "\U0001f600 caf\u00e9"]
    examples = [question(lead + "Paris is  big. \U0001f600 caf\u00e9", answer) for answer in answers]
    assert decode_gold(examples, SPANS.features(examples, tokenizer, 64, for_training=True)) == answers


@pytest.mark.parametrize("name", [tokenizers.ROBERTA, "google/bert_uncased_L-2_H-128_A-2"])
def test_gold_positions_decode_on_real_prose(name):
    """The contexts are from Python's language reference, and each answer is a run of up to four of their words."""
    tokenizer, rng, examples = other_tokenizers.load(from_hub(name)), random.Random(0), []
    for context in (text[:3000] for text in sources.sample() if text):
        runs = list(re.finditer(r"(?<= )[A-Za-z]+( [A-Za-z]+){0,3}(?=[ .,])", context))
        examples += [Example("q", "Where?", context, [(one.start(), one[0])]) for one in rng.sample(runs, 3)]
    answers = decode_gold(examples, SPANS.features(examples, tokenizer, 384, for_training=True))
    checked = 0
    encoded = tokenizer.backend.encode_batch([example.text2 for example in examples], add_special_tokens=False)
    for example, answer, one in zip(examples, answers, encoded, strict=True):
        start, gold = example.label[0]
        if start in {a for a, _ in one.offsets} and start + len(gold) in {b for _, b in one.offsets}:
            assert answer == gold
            checked += 1
    assert checked > 0.98 * len(examples)


@given(st.integers(0, 60), st.integers(1, 20), st.integers(0, 60), st.integers(32, 60))
def test_positive_windows_are_those_with_the_whole_answer_and_there_is_one(corpus, before, length, after, max_length):
    tokenizer = other_tokenizers.load(corpus)
    example = question("the" + " the" * before + " owl" * length + " the" * after, " ".join(["owl"] * length), "the")
    ((owl,),) = tokenizer.encode([" owl"])
    windows = SPANS.features([example], tokenizer, max_length, for_training=True)
    assert any(window.target != (0, 0) for window in windows)
    for window in windows:
        first, last = window.target
        assert len(window.ids) <= max_length
        assert window.ids[first : last + 1] == [owl] * length if window.ids.count(owl) == length else first == last == 0
    seen = {
        tuple(pair) for window in SPANS.features([example], tokenizer, max_length, False) for pair in window.offsets
    }
    assert len(seen) == 1 + before + length + after


def test_odd_questions_and_contexts_each_get_one_answer_from_the_context(tokenizer):
    context = "the cat <mask> had [SEP] 12 </s> kittens<pad>"
    examples = [question(context, "cat", text) for text in (" " * 5000, "why " * 600, "")]
    examples += [Example("empty", "Who?", "", None), Example("blank", "Who?", "   ", None)]
    windows = SPANS.features(examples, tokenizer, 384, for_training=False)
    assert max(window.second for window in windows) <= finetune.MAX_QUESTION + 3
    assert not {tokenizer.mask_id, tokenizer.pad_id} & set(windows[0].ids)
    assert tokenizer.sep_id not in windows[0].ids[windows[0].second : -1]

    logits = [np.random.default_rng(0).normal(size=(len(window.ids), 2)) for window in windows]
    for window, both in zip(windows, logits, strict=True):
        both[: window.second] = both[-1] = 100  # the question and the special tokens are tempting
    answers = SPANS.predictions(examples, windows, logits)
    assert all(answer and answer in context for answer in answers[:3]) and answers[3:] == ["", ""]


@pytest.mark.parametrize(
    ("prediction", "golds", "f1", "exact"),
    [
        ("The Cat,", ["a  cat"], 1, 1),
        ("dog's theory", ["owl", "dogs theory"], 1, 1),
        ("cat cat dog", ["cat owl"], 2 * (1 / 3 * 1 / 2) / (1 / 3 + 1 / 2), 0),
        ("dog cat", ["cat dog", "cat"], 1, 0),
        ("", ["cat"], 0, 0),
    ],
)
def test_worked_scores(prediction, golds, f1, exact):
    answers = [[(0, gold) for gold in golds]]
    assert (finetune.answer_f1([prediction], answers), finetune.exact_match([prediction], answers)) == pytest.approx(
        (f1, exact)
    )
