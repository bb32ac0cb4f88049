"""Systems from outside the paper, one file each, reached by name.

An encoder is built from a model.Config, has `config`, `tokens` and `layers`, and is called as model.Encoder is.
"""

from typing import Any

from extras.modern import ModernEncoder
from model import Encoder

ENCODERS: dict[str, Any] = {"bert": Encoder, "modern": ModernEncoder}
