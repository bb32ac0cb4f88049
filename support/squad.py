"""SQuAD's spans: contexts into windows of tokens, logits back into slices of the context, and the official scores."""

import re
import string
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from support.benchmarks import Example
from support.cli import note
from support.tokenizer import Tokenizer

STRIDE = 128  # tokens from the start of one window to the start of the next
MAX_QUESTION, MAX_ANSWER = 64, 30  # tokens


class Window(NamedTuple):
    ids: list[int]
    second: int  # the position of the context's first token
    target: tuple[int, int]  # the answer's first and last position, or (0, 0) unless it is wholly inside
    question: int  # an index into the examples
    offsets: np.ndarray  # (context tokens, 2): the characters of each


def windows(examples: Sequence[Example], tokenizer: Tokenizer, max_length: int, for_training: bool) -> list[Window]:
    """At least one window for each question. In training, one of them holds the answer."""
    contexts = list(dict.fromkeys(example.text2 or "" for example in examples))
    encoded = {
        context: (ids, trimmed(context, offsets))
        for context, (ids, offsets) in zip(contexts, tokenizer.encode_with_offsets(contexts), strict=True)
    }
    space = max_length - len(tokenizer.join([], [])[0])
    result, too_long = [], []
    for number, question in enumerate(tokenizer.encode([" ".join(example.text.split()) for example in examples])):
        example, question = examples[number], question[: min(MAX_QUESTION, space // 2)]
        context, offsets = encoded[example.text2 or ""]
        room = space - len(question)
        stride = min(STRIDE, (room + 1) // 2)
        starts = list(range(0, max(0, len(context) - room) + stride, stride))
        first, last = answer_tokens(offsets, *example.label[0]) if for_training else (-1, -1)
        if for_training and (first < 0 or last - first >= room):
            too_long.append(example.id)
            continue
        if for_training and not any(start <= first and last < start + room for start in starts):
            starts.append(first - (room - (last - first + 1)) // 2)
        for start in starts:
            ids, second = tokenizer.join(question, context[start : start + room])
            is_inside = start <= first and last < start + room
            target = (second + first - start, second + last - start) if is_inside else (0, 0)
            result.append(Window(ids, second, target, number, offsets[start : start + room]))
    if too_long:
        note(f"left out {len(too_long)} training question(s) whose answer fits no window, such as {too_long[0]}")
    return result


def trimmed(context: str, offsets: Sequence[tuple[int, int]]) -> np.ndarray:
    """Offsets without white space at their start, which some tokenizers include. A blank token's become empty."""
    return np.array([(end - len(context[start:end].lstrip()), end) for start, end in offsets], np.int32).reshape(-1, 2)


def answer_tokens(offsets: np.ndarray, start: int, text: str) -> tuple[int, int]:
    """The first and last token that overlap the answer, or (-1, -1)."""
    begins, ends = offsets.T
    overlapping = np.flatnonzero((begins < ends) & (ends > start) & (begins < start + len(text)))
    return (int(overlapping[0]), int(overlapping[-1])) if len(overlapping) else (-1, -1)


def decode(examples: Sequence[Example], features: Sequence[Window], logits: Sequence[np.ndarray]) -> list[str]:
    """For each question, the slice of its context with the highest start plus end logit over all its windows."""
    answers, best = [""] * len(examples), [-np.inf] * len(examples)
    for window, both in zip(features, logits, strict=True):
        begins, ends = window.offsets.T
        if not len(begins):
            continue
        start, end = np.where(begins < ends, both[window.second : window.second + len(begins)].T, -np.inf)
        end = np.concatenate([end, np.full(MAX_ANSWER - 1, -np.inf)])
        scores = start[:, None] + np.lib.stride_tricks.sliding_window_view(end, MAX_ANSWER)  # (first token, length - 1)
        first, extra = divmod(int(scores.argmax()), MAX_ANSWER)
        if scores[first, extra] > best[window.question]:
            best[window.question] = scores[first, extra]
            answers[window.question] = (examples[window.question].text2 or "")[begins[first] : ends[first + extra]]
    return answers


Answers = Sequence[tuple[int, str]]


def words(answer: str) -> list[str]:
    """The official evaluator compares lower-case words, without ASCII punctuation or articles."""
    bare = answer.lower().translate(str.maketrans("", "", string.punctuation))
    return re.sub(r"\b(?:a|an|the)\b", " ", bare).split()


def exact_match(predictions: Sequence[str], golds: Sequence[Answers]) -> float:
    pairs = zip(predictions, golds, strict=True)
    return float(np.mean([any(words(prediction) == words(text) for _, text in gold) for prediction, gold in pairs]))


def f1(predictions: Sequence[str], golds: Sequence[Answers]) -> float:
    def overlap(ours: list[str], theirs: list[str]) -> float:
        return 2 * (Counter(ours) & Counter(theirs)).total() / max(1, len(ours) + len(theirs))

    pairs = zip(predictions, golds, strict=True)
    return float(np.mean([max(overlap(words(answer), words(text)) for _, text in gold) for answer, gold in pairs]))
