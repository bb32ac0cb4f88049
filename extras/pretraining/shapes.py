"""Micro-batches of a few shapes only, for kernels that are compiled or planned anew for each shape.

A micro-batch is filled up to a shape with sequences that nothing scores. To the network they are ordinary ones, so no
real token sees them, and flash attention covers them: tokens past its last sequence would get unwritten gradients.
"""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from model import Packing
from objectives import IGNORE
from train import MicroBatch, Scored

MULTIPLE = 64  # of the tokens and of the scored tokens, in a `rounded` micro-batch


class Shape(NamedTuple):
    sequences: int
    width: int
    tokens: dict[str, int]  # of each Packing in a micro-batch, by its field's name
    scored: dict[str, int]  # and of each Scored

    def holds(self, other: "Shape") -> bool:
        fillers = self.sequences - other.sequences
        if fillers < 1 or other.width > self.width:
            return False
        for name, tokens in other.tokens.items():  # no filler sequence may be empty or too long
            if not fillers <= self.tokens[name] - tokens <= fillers * self.width:
                return False
        return all(count <= self.scored[name] for name, count in other.scored.items())


def shape_of(micro: MicroBatch) -> Shape:
    fields = micro._asdict()
    packings = {name: field for name, field in fields.items() if isinstance(field, Packing)}
    sequences, width = next(iter(packings.values())).mask.shape
    tokens = {name: len(packing.real) for name, packing in packings.items()}
    scored = {name: len(field.tokens) for name, field in fields.items() if isinstance(field, Scored)}
    for name, field in fields.items():
        if isinstance(field, list):
            scored |= {f"{name} {number}": len(one.tokens) for number, one in enumerate(field)}
    return Shape(sequences, width, tokens, scored)


def rounded(micro: MicroBatch) -> MicroBatch:
    """For bf16 on a CPU, where planning the products for a new number of tokens takes a fifth of a tiny step."""
    own = shape_of(micro)
    fillers = math.ceil((MULTIPLE - 1) / (own.width - 1))  # each has a token, and room for its share of the rest
    tokens = {name: MULTIPLE * math.ceil((count + fillers) / MULTIPLE) for name, count in own.tokens.items()}
    scored = {name: MULTIPLE * math.ceil(count / MULTIPLE) for name, count in own.scored.items()}
    return filled(micro, Shape(own.sequences + fillers, own.width, tokens, scored))


def filled(micro: MicroBatch, shape: Shape) -> MicroBatch:
    own = shape_of(micro)
    fillers = shape.sequences - own.sequences
    margins = (0, shape.width - own.width, 0, fillers)
    fields: dict[str, Any] = {}
    for name, field in micro._asdict().items():
        if isinstance(field, Packing):
            spare = shape.tokens[name] - own.tokens[name]
            lengths = (spare + torch.arange(fillers)) // fillers  # as even as can be, and summing to `spare`
            mask = F.pad(field.mask, margins)
            mask[own.sequences :] = torch.arange(shape.width) < lengths[:, None]
            fields[name] = Packing.of(mask)
            last_token = shape.tokens[name] - 1
        elif isinstance(field, Scored):
            fields[name] = lengthened(field, shape.scored[name], last_token)
        elif isinstance(field, list):
            fields[name] = [lengthened(one, shape.scored[f"{name} {number}"], 0) for number, one in enumerate(field)]
        else:
            fields[name] = F.pad(field, margins)
    return type(micro)(**fields)


def lengthened(scored: Scored, count: int, token: int) -> Scored:
    extra = (0, count - len(scored.tokens))
    return Scored(F.pad(scored.tokens, extra, value=token), F.pad(scored.labels, extra, value=IGNORE))
