"""The weights from which --recipe fast starts a modern encoder. They owe nothing to any corpus or objective.

BERT's are all small and random, and much of a short run goes into leaving them.
"""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from extras.encoders.modern import Layer, ModernEncoder
from model import MaskedLM, Network
from support.tokenizer import Tokenizer

GAIN = 0.68  # a block's first matrix has this standard deviation, over the root of its width
TAPS = (0.5, 1.5, 0.0, 1.5, 0.5)  # the convolution's sizes: the nearest neighbours count most, the token itself not
SPELLING = 0.1  # the standard deviation of what its spelling adds to a token's embedding


@torch.no_grad()
def set_up(network: Network, tokenizer: Tokenizer) -> None:
    """Other encoders keep their own. --from-scratch starts here too, so no objective is credited with these."""
    encoder = network.encoder
    if not isinstance(encoder, ModernEncoder):
        return
    hidden = encoder.config.hidden
    encoder.tokens.weight += SPELLING * spelling_vectors(tokenizer.texts(), hidden)
    for module in network.modules():
        if isinstance(module, Layer):
            module.mix.weight *= torch.tensor(TAPS)
            for first, last in [(module.qkv, module.attention_out), (module.up, module.down)]:
                first.weight.normal_(std=GAIN / first.in_features**0.5)
                last.weight.zero_()  # so a block adds no noise before it has learnt something
        elif isinstance(module, MaskedLM):
            module.get_parameter("transform.weight").normal_(std=GAIN / hidden**0.5)


def spelling_vectors(texts: Sequence[str | None], hidden: int) -> Tensor:
    """Each token's is a sum of random vectors, one for each of its features, so that walked starts near talked."""
    vector_of: dict[object, Tensor] = defaultdict(lambda: torch.randn(hidden))
    vectors = torch.zeros(len(texts), hidden)
    for number, text in enumerate(texts):
        if text:
            word = text.strip()
            form = (text.startswith(" "), word.isalpha(), word.isdigit(), word[:1].isupper())
            features = [form, ("start", text[:5].lower()), *((length, word[-length:]) for length in (1, 2, 3))]
            vectors[number] = torch.stack([vector_of[one] for one in features]).sum(0) / len(features) ** 0.5
    return vectors
