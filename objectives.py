"""The paper's six pretraining objectives (section 2, appendix A): token ids in, corrupted ids and labels out.

An objective is a pure function of padded ids (B sequences, T tokens), a Vocabulary, a random generator and a rate.
It changes no argument and runs on the device of its arguments. Special tokens and padding are never chosen,
drawn or scored, and the amount of padding changes no draw. A label says "changed" exactly when the token
differs from the original. A new one is a function and an Objective, here or in a file of your own.
"""

import string
import unicodedata
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Generator, Tensor

# fmt: off
__all__ = [
    "mlm", "shuffle", "random", "shuffle_random", "token_type", "first_char", "stop_word", "Objective", "OBJECTIVES",
    "IGNORE", "loss_sum", "predict", "choose", "permute", "replace", "STOP_WORDS", "Vocabulary",
]
# fmt: on

IGNORE = -100  # the label of a position that is not scored


def mlm(ids: Tensor, vocab: "Vocabulary", rng: Generator, rate: float = 0.15) -> tuple[Tensor, Tensor]:
    """Masked language modelling, the baseline (section 3). Of the chosen: 80% masked, 10% random, 10% kept.

    the cat sat down -> the <mask> sat down; labels: . cat . .
    """
    chosen = choose(vocab.is_text[ids], rate, rng)
    fate = uniform(chosen, rng)
    corrupted = ids.masked_fill(chosen & (fate < 0.8), vocab.mask_id)
    corrupted = replace(corrupted, chosen & (fate >= 0.9), vocab, rng)
    return corrupted, ids.masked_fill(~chosen, IGNORE)


def shuffle(ids: Tensor, vocab: "Vocabulary", rng: Generator, rate: float = 0.15) -> tuple[Tensor, Tensor]:
    """Shuffled Word Detection (section 2, equation 1).

    the cat sat down -> the down sat cat; labels: 0 1 0 1
    """
    text = vocab.is_text[ids]
    corrupted, _ = permute(ids, text, rate, rng)
    return corrupted, (corrupted != ids).long().masked_fill(~text, IGNORE)


def random(ids: Tensor, vocab: "Vocabulary", rng: Generator, rate: float = 0.15) -> tuple[Tensor, Tensor]:
    """Random Word Detection (section 2, equation 1).

    the cat sat down -> the cat blue down; labels: 0 0 1 0
    """
    text = vocab.is_text[ids]
    chosen = choose(text, rate, rng)
    return replace(ids, chosen, vocab, rng), chosen.long().masked_fill(~text, IGNORE)


def shuffle_random(ids: Tensor, vocab: "Vocabulary", rng: Generator, rate: float = 0.1) -> tuple[Tensor, Tensor]:
    """Manipulated Word Detection (section 2, equation 2): 10% shuffled, and another 10% random.

    the cat sat down -> the down blue cat; labels: 0 1 2 1
    """
    text = vocab.is_text[ids]
    shuffled, moved = permute(ids, text, rate, rng)
    share_left = torch.where(text.sum(1) >= 2, 1 - rate, 1.0)  # a lone token is never shuffled
    chosen = choose(text & ~moved, rate / share_left, rng)
    labels = (shuffled != ids).long().masked_fill(chosen, 2)
    return replace(shuffled, chosen, vocab, rng), labels.masked_fill(~text, IGNORE)


def token_type(ids: Tensor, vocab: "Vocabulary", rng: Generator, rate: float = 0.15) -> tuple[Tensor, Tensor]:
    """Masked Token Type Classification (section 2).

    the cat sat down -> <mask> cat <mask> down; labels: stop-word . content .
    """
    chosen = choose(vocab.is_text[ids], rate, rng)
    return ids.masked_fill(chosen, vocab.mask_id), vocab.token_type[ids].masked_fill(~chosen, IGNORE)


def first_char(ids: Tensor, vocab: "Vocabulary", rng: Generator, rate: float = 0.15) -> tuple[Tensor, Tensor]:
    """Masked First Character Prediction (section 2).

    the cat sat down -> the <mask> sat down; labels: . c . .
    """
    chosen = choose(vocab.is_text[ids], rate, rng)
    return ids.masked_fill(chosen, vocab.mask_id), vocab.first_char[ids].masked_fill(~chosen, IGNORE)


def stop_word(ids: Tensor, vocab: "Vocabulary", rng: Generator, rate: float = 0.15) -> tuple[Tensor, Tensor]:
    """Masked Stop Word Detection, which the paper tried and found too easy (section 5).

    the cat sat down -> <mask> cat <mask> down; labels: 1 . 0 .
    """
    corrupted, types = token_type(ids, vocab, rng, rate)
    return corrupted, (types == TOKEN_TYPES.index("stop word")).long().masked_fill(types == IGNORE, IGNORE)


@dataclass(frozen=True)
class Objective:
    corrupt: Callable[..., tuple[Tensor, Tensor]]
    classes: tuple[str, ...]  # in the labels' order. With no class it predicts a token, and with one a number
    lr_base: float  # peak learning rate at size base (the paper's Table 2)
    lr: float  # peak learning rate at the other sizes
    max_rate: float = 1.0

    @property
    def outputs(self) -> int:
        """The number of logits for each token. A binary task has one."""
        return 1 if len(self.classes) == 2 else len(self.classes)


MANIPULATIONS = ("original", "shuffled", "random")
TOKEN_TYPES = ("stop word", "digit", "punctuation", "content")
FIRST_CHARS = (*string.ascii_lowercase, "digit", "punctuation", "other")

OBJECTIVES = {
    "mlm": Objective(mlm, (), lr_base=1e-4, lr=1e-4),
    "shuffle": Objective(shuffle, ("original", "shuffled"), lr_base=1e-5, lr=5e-5),
    "random": Objective(random, ("original", "random"), lr_base=5e-5, lr=5e-5),
    "shuffle_random": Objective(shuffle_random, MANIPULATIONS, lr_base=5e-5, lr=5e-5, max_rate=0.5),
    "token_type": Objective(token_type, TOKEN_TYPES, lr_base=1e-4, lr=1e-4),
    "first_char": Objective(first_char, FIRST_CHARS, lr_base=5e-5, lr=1e-4),
    "stop_word": Objective(stop_word, ("other", "stop word"), lr_base=1e-4, lr=1e-4),  # our rates: token_type's
}


def loss_sum(logits: Tensor, labels: Tensor, is_number: bool = False) -> Tensor:
    """Equation 1 for one logit a token and equation 2 for more, summed over the scored tokens.

    The 1 / N is left to the caller, who knows the count over all ranks and micro-batches.
    """
    logits, labels = logits.flatten(0, -2).float(), labels.flatten()
    if is_number:  # ours: the squared error, for an objective with one name in its classes
        return torch.where(labels.isnan() | (labels == IGNORE), 0.0, logits[:, 0] - labels).square().sum()
    if logits.size(1) == 1:
        scored = (labels != IGNORE).float()
        return F.binary_cross_entropy_with_logits(logits[:, 0], labels * scored, weight=scored, reduction="sum")
    return F.cross_entropy(logits, labels, ignore_index=IGNORE, reduction="sum")


def predict(logits: Tensor) -> Tensor:
    """The likeliest class of each token."""
    return (logits[..., 0] > 0).long() if logits.size(-1) == 1 else logits.argmax(-1)


# The random choices that the objectives are made of.


def choose(eligible: Tensor, rate: float | Tensor, rng: Generator) -> Tensor:
    """A mask of `rate` of each sequence's eligible positions."""
    count = round_at_random(rate * eligible.sum(1), rng)  # (B,)
    order, slot = random_order(eligible, rng)
    return torch.zeros_like(eligible).scatter(1, order, slot < count[:, None]) & eligible


def permute(ids: Tensor, eligible: Tensor, rate: float, rng: Generator) -> tuple[Tensor, Tensor]:
    """Move `rate` of each sequence's eligible tokens among themselves. Returns the ids, and which were moved."""
    available = eligible.sum(1)  # (B,)
    count = round_at_random(rate * available, rng)
    count = torch.where(count == 1, 2 * round_at_random(count / 2, rng), count)  # one cannot move: make it 0 or 2
    count = torch.where(available >= 2, count, 0)[:, None]
    order, slot = random_order(eligible, rng)
    # Each of the first `count` positions in that order takes the next one's token, so none keeps its own.
    source = order.gather(1, torch.where(slot < count, (slot + 1) % count.clamp(min=1), slot))
    return ids.scatter(1, order, ids.gather(1, source)), torch.zeros_like(eligible).scatter(1, order, slot < count)


def replace(ids: Tensor, chosen: Tensor, vocab: "Vocabulary", rng: Generator) -> Tensor:
    """Put a different text token, drawn uniformly, at each chosen position."""
    own = torch.searchsorted(vocab.text_ids, ids[chosen])
    hop = torch.randint(1, len(vocab.text_ids), own.shape, generator=rng, device=ids.device)
    return ids.masked_scatter(chosen, vocab.text_ids[(own + hop) % len(vocab.text_ids)])


def random_order(eligible: Tensor, rng: Generator) -> tuple[Tensor, Tensor]:
    """Each sequence's positions (B, T), the eligible ones first and in random order; and the slots 0 to T - 1."""
    return uniform(eligible, rng).argsort(dim=1, stable=True), torch.arange(eligible.size(1), device=eligible.device)


def uniform(where: Tensor, rng: Generator) -> Tensor:
    """A draw from [0, 1) at each true position, and 1 elsewhere."""
    draws = torch.rand(int(where.sum()), generator=rng, device=where.device)
    return torch.ones_like(where, dtype=draws.dtype).masked_scatter(where, draws)


def round_at_random(x: Tensor, rng: Generator) -> Tensor:
    """1.2 becomes 2 one time in five and 1 otherwise, so that rates hold on short sequences too."""
    return x.long() + (torch.rand(x.shape, generator=rng, device=x.device) < x.frac())


# What the objectives know about tokens.

# NLTK's English stop words (the NLTK project, https://www.nltk.org) as they stood when the paper was written.
STOP_WORDS = frozenset(
    """
    i me my myself we our ours ourselves you you're you've you'll you'd your yours yourself yourselves he him his
    himself she she's her hers herself it it's its itself they them their theirs themselves what which who whom this
    that that'll these those am is are was were be been being have has had having do does did doing a an the and but
    if or because as until while of at by for with about against between into through during before after above
    below to from up down in out on off over under again further then once here there when where why how all any
    both each few more most other some such no nor not only own same so than too very s t can will just don don't
    should should've now d ll m o re ve y ain aren aren't couldn couldn't didn didn't doesn doesn't hadn hadn't hasn
    hasn't haven haven't isn isn't ma mightn mightn't mustn mustn't needn needn't shan shan't shouldn shouldn't wasn
    wasn't weren weren't won won't wouldn wouldn't
    """.split()
)


@dataclass(frozen=True)
class Vocabulary:
    mask_id: int
    is_text: Tensor  # for each id: false for special tokens, padding and unused rows
    text_ids: Tensor  # the ids for which that is true, in rising order
    token_type: Tensor  # for each id: an index into TOKEN_TYPES
    first_char: Tensor  # for each id: an index into FIRST_CHARS
    counts: Tensor | None = None  # for each id: how often it occurs in the training text

    @classmethod
    def from_texts(
        cls,
        texts: Sequence[str | None],
        mask_id: int,
        stop_words: Collection[str] = STOP_WORDS,
        device: torch.device | str = "cpu",
    ) -> "Vocabulary":
        """`texts[i]` is what id i decodes to, or None if it is special or unused."""
        words = [(text or "").strip().lower() for text in texts]
        is_text = torch.tensor([text is not None for text in texts], device=device)
        types = torch.tensor([TOKEN_TYPES.index(type_of(word, stop_words)) for word in words], device=device)
        firsts = torch.tensor([FIRST_CHARS.index(first_char_of(word)) for word in words], device=device)
        return cls(mask_id, is_text, is_text.nonzero().squeeze(1), types, firsts)


def type_of(word: str, stop_words: Collection[str]) -> str:
    if word in stop_words or (word.startswith(("'", "\u2019")) and word[1:] in stop_words):  # 's and 't count
        return "stop word"
    if word.isdigit():
        return "digit"
    return "punctuation" if word and all(map(is_punctuation, word)) else "content"


def first_char_of(word: str) -> str:
    first = word[:1] or " "
    if first in string.ascii_lowercase:
        return first
    if first.isdigit():
        return "digit"
    return "punctuation" if is_punctuation(first) else "other"


def is_punctuation(character: str) -> bool:
    """As in BERT's tokenizer: Unicode's punctuation, and ASCII symbols such as $ and +."""
    return character in string.punctuation or unicodedata.category(character).startswith("P")
