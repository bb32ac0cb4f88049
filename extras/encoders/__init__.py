"""What --arch can name. Each is a model.Encoder: built from a model.Config, and called in the same way."""

from extras.encoders.convbert import ConvEncoder
from extras.encoders.electra import ElectraEncoder
from extras.encoders.modern import ModernEncoder
from extras.encoders.modernbert import ModernBertEncoder
from model import Encoder

ENCODERS: dict[str, type[Encoder]] = {
    "bert": Encoder,
    "modernbert": ModernBertEncoder,
    "modern": ModernEncoder,
    "convbert": ConvEncoder,
    "electra": ElectraEncoder,
}
