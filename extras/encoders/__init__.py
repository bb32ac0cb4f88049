"""What --arch can name. Each is a model.Encoder: built from a model.Config, and called in the same way."""

from extras.encoders import convbert, electra, modern, modernbert
from model import Encoder

ENCODERS: dict[str, type[Encoder]] = {
    "bert": Encoder,
    "modernbert": modernbert.ModernBertEncoder,
    "modern": modern.ModernEncoder,
    "convbert": convbert.ConvEncoder,
    "electra": electra.ElectraEncoder,
}
