"""Filling the masks that a user types. Nowhere else does a text become the mask token."""

import re

import torch

from model import MaskedLM
from support.cli import UserError
from support.corpus.tokenizer import Tokenizer
from support.weights import checkpoint
from support.weights.checkpoint import Checkpoint
from tools.explain.views import printable

MASK = re.compile(r"\s*(?:<mask>|\[MASK\])", re.IGNORECASE)  # it stands for a token together with its space
GUESSES = 5


@torch.no_grad()
def probabilities(sentence: str, source: Checkpoint, tokenizer: Tokenizer) -> torch.Tensor:
    """(masks, vocabulary)"""
    first, *others = tokenizer.encode(MASK.split(sentence))
    for piece in others:
        first += [tokenizer.mask_id, *piece]
    if len(first) > (most := source.config.max_length - 2):
        raise UserError(f"the sentence has {len(first)} tokens; give one of at most {most}")
    network = MaskedLM(checkpoint.encoder_of(source)).eval()
    checkpoint.load_weights(network, source.weights)
    ids = torch.tensor([tokenizer.join(first)[0]])
    logits = network(ids, torch.ones_like(ids, dtype=torch.bool), scored=ids == tokenizer.mask_id)
    return logits[:, : tokenizer.size].softmax(1)


def show(sentence: str, source: Checkpoint) -> str:
    tokenizer = Tokenizer(source.tokenizer)
    lines = []
    for number, row in enumerate(probabilities(sentence, source, tokenizer), 1):
        shares, ids = row.topk(GUESSES)
        guesses = [f"{printable(tokenizer, int(id))} {share:.1%}" for id, share in zip(ids, shares, strict=True)]
        lines.append(f"mask {number}:  {'   '.join(guesses)}")
    return "\n".join(lines)
