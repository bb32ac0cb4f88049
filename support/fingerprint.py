"""What a network computes, as a few of its outputs for a fixed input. A checkpoint stores them beside its weights.

If the same weights give other outputs later, the network has been edited in a way that matters.
"""

import copy
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from model import MaskedLM, Network

Outputs = dict[str, Tensor]  # of the encoder, and of a head that can be exported
TASK_HEADS = ("sequence", "span", "token")
MAX_LENGTH = 512
TOLERANCE = 3e-4  # of the largest output. Another processor's rounding stays far below that


@torch.no_grad()
def outputs_of(network: Network, weights: Mapping[str, Tensor], head: str | None, length: int) -> Outputs:
    """With these `weights`, in fp32 on the CPU, for a sequence of `length` tokens and one of half as many."""
    on_the_cpu = {id(weight): nn.Parameter(weights[name]) for name, weight in network.named_parameters()}
    network = copy.deepcopy(network, on_the_cpu).cpu().eval()  # which copies no weight, and leaves a GPU's as they are
    length = min(length, MAX_LENGTH, network.encoder.config.max_length)
    places = torch.arange(length).repeat(2, 1)
    ids = (7919 * places + torch.tensor([[1], [2]])) % network.encoder.config.vocab_size
    mask = places < torch.tensor([[length], [length // 2]])
    segments = (places > length // 4).long()

    states = four_rows(network.encoder(ids, mask, segments)[mask])
    outputs = {"encoder": states}
    if isinstance(network, MaskedLM):
        outputs["mlm"] = network.head(states)
    elif head in TASK_HEADS and type(network) is not Network:
        logits = network(ids, mask, segments)
        outputs[head] = logits if head == "sequence" else four_rows(logits[mask])
    return {name: rows[:, :8].clone() for name, rows in outputs.items()}


def four_rows(rows: Tensor) -> Tensor:
    return rows[torch.linspace(0, len(rows) - 1, 4).long()]


def agree(stored: Outputs, found: Outputs, tolerance: float = TOLERANCE) -> bool:
    """In the parts that both have."""
    return all(
        stored[name].shape == found[name].shape
        and stored[name].allclose(found[name], 0, tolerance * float(stored[name].nan_to_num().abs().max()), True)
        for name in stored.keys() & found.keys()
    )
