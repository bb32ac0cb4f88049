"""What --arch can name beside bert. Each is a model.Encoder: built from a model.Config, and called in the same way."""

from torch import Tensor

from extras.encoders import convbert, electra, modern, modernbert
from model import Encoder, Mask, Packing
from support.checkpoint import ENCODERS

ENCODERS |= {
    "modernbert": modernbert.ModernBertEncoder,
    "modern": modern.ModernEncoder,
    "convbert": convbert.ConvEncoder,
    "electra": electra.ElectraEncoder,
}


def accepting_packings(encoder: Encoder) -> Encoder:
    """The same encoder. If it overrides `forward`, that is from now on given a mask in place of a Packing."""
    if type(encoder).forward is Encoder.forward:
        return encoder
    own_forward = encoder.forward

    def forward(ids: Tensor, mask: Mask, segments: Tensor | None = None, scored: Tensor | None = None) -> Tensor:
        if not isinstance(mask, Packing):
            return own_forward(ids, mask, segments, scored)
        padded_mask = mask.mask.cpu()
        if scored is None:
            return own_forward(ids, padded_mask, segments, None)
        return own_forward(ids, padded_mask, segments, padded_mask).index_select(0, scored)

    encoder.forward = forward  # type: ignore[method-assign]
    return encoder
