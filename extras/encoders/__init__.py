"""What --arch can name. Each is a model.Encoder: built from a model.Config, and called in the same way."""

from extras.encoders.convbert import ConvEncoder
from extras.encoders.modern import ModernEncoder
from model import Encoder

ENCODERS: dict[str, type[Encoder]] = {"bert": Encoder, "modern": ModernEncoder, "convbert": ConvEncoder}
