"""A few fixed shapes for --compile, and filling a micro-batch up to one of them.

Filler tokens get rows of their own, which nothing scores. To the network they are ordinary rows, so no real token
sees them, and flash attention covers them: tokens past its last row would get gradients that were never written.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from model import Packing
from objectives import IGNORE
from support.seams.task import Scored

MOST_SHAPES = 3
SMALLEST_GAIN = 0.04  # a shape must be this much smaller than the next to repay compiling it


class Shape(NamedTuple):
    rows: int
    width: int
    tokens: dict[str, int]  # of each Packing among the inputs, by its field's name
    scored: dict[str, int]  # and of each Scored

    def holds(self, other: "Shape") -> bool:
        filler_rows = self.rows - other.rows
        if filler_rows < 1 or other.width > self.width:
            return False
        for name, tokens in other.tokens.items():  # no filler row may be empty or too long
            if not filler_rows <= self.tokens[name] - tokens <= filler_rows * self.width:
                return False
        return all(count <= self.scored[name] for name, count in other.scored.items())


def shape_of(inputs: Any) -> Shape:
    fields = inputs._asdict()
    packings = {name: field for name, field in fields.items() if isinstance(field, Packing)}
    rows, width = next(iter(packings.values())).mask.shape
    tokens = {name: len(packing.real) for name, packing in packings.items()}
    scored = {name: len(field.tokens) for name, field in fields.items() if isinstance(field, Scored)}
    for name, field in fields.items():
        if isinstance(field, list):
            scored |= {f"{name} {number}": len(one.tokens) for number, one in enumerate(field)}
    return Shape(rows, width, tokens, scored)


def choose_shapes(sample: Sequence[Any]) -> list[Shape]:
    """Shapes that hold the sample's inputs, from the smallest up and evenly spaced in their number of tokens."""
    seen = [shape_of(inputs) for inputs in sample]
    totals = [next(iter(shape.tokens.values())) for shape in seen]
    spacing = max((max(totals) - min(totals) + 1) / MOST_SHAPES, SMALLEST_GAIN * max(totals))
    bands: dict[int, list[Shape]] = {}
    for shape, total in zip(seen, totals, strict=True):
        bands.setdefault(int((max(totals) - total) / spacing), []).append(shape)
    width = max(shape.width for shape in seen)
    return [holding(bands[number], width, spacing) for number in sorted(bands, reverse=True)]


def holding(band: Sequence[Shape], width: int, spacing: float) -> Shape:
    """A shape for all in the band, with filler rows enough for anything down to the shape below it."""
    rows = max(shape.rows for shape in band) + math.ceil(spacing / width)
    while True:
        rows += 1
        # Each filler row needs a token.
        tokens = {name: with_room(max(own.tokens[name] + rows - own.rows for own in band)) for name in band[0].tokens}
        scored = {name: with_room(max(own.scored[name] for own in band)) for name in band[0].scored}
        shape = Shape(rows, width, tokens, scored)
        if all(shape.holds(own) for own in band):
            return shape


def with_room(count: int) -> int:
    """A hundredth more, for what the sample did not show, rounded up to a multiple of 16."""
    return 16 * math.ceil((1.01 * count + 1) / 16)


def filled(inputs: Any, shape: Shape) -> Any:
    own = shape_of(inputs)
    filler_rows = shape.rows - own.rows
    margins = (0, shape.width - own.width, 0, filler_rows)
    fields: dict[str, Any] = {}
    for name, field in inputs._asdict().items():
        if isinstance(field, Packing):
            filler = shape.tokens[name] - own.tokens[name]
            lengths = (filler + torch.arange(filler_rows)) // filler_rows  # as even as can be, and summing to `filler`
            mask = F.pad(field.mask, margins)
            mask[own.rows :] = torch.arange(shape.width) < lengths[:, None]
            fields[name] = Packing.of(mask)
            last_token = shape.tokens[name] - 1
        elif isinstance(field, Scored):
            fields[name] = lengthened(field, shape.scored[name], last_token)
        elif isinstance(field, list):
            fields[name] = [lengthened(one, shape.scored[f"{name} {number}"], 0) for number, one in enumerate(field)]
        else:
            fields[name] = F.pad(field, margins)
    return type(inputs)(**fields)


def lengthened(scored: Scored, count: int, token: int) -> Scored:
    extra = (0, count - len(scored.tokens))
    return Scored(F.pad(scored.tokens, extra, value=token), F.pad(scored.labels, extra, value=IGNORE))
