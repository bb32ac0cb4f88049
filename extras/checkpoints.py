"""Any model that --ckpt or --init can name: with any of our encoders, or from Hugging Face."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from torch import Tensor, nn

from extras.encoders import ENCODERS, first_weights
from extras.huggingface import importing
from model import Encoder, MaskedLM, Network
from support import checkpoint, files
from support.checkpoint import Checkpoint, load_weights
from support.tokenizer import Tokenizer


def load(name: str) -> Checkpoint:
    """With its path and a hash of its files."""
    path = checkpoint.find(name)
    if path and path.is_file():
        found = replace(read(path), path=path, hash=files.digest(path))
    else:
        found = importing.load(name, path)
    checkpoint.announce(name, found, ENCODERS)
    return found


def read(path: Path) -> Checkpoint:
    return checkpoint.read(path, ENCODERS)


def encoder_of(ckpt: Checkpoint, fresh: bool = False, dropout: float | None = None) -> Encoder:
    """The checkpoint's encoder, or a `fresh` one of the same shape, such as its recipe starts from."""
    encoder = checkpoint.encoder_of(ckpt, fresh, dropout, ENCODERS)
    if fresh and ckpt.defaults.init_fast_lr:  # only the fast recipe sets it
        first_weights.set_up(Network(encoder), Tokenizer(ckpt.tokenizer))
    return encoder


def with_head(encoder: Encoder, head: str | None, outputs: int, pooling: str) -> Network:
    """`head` is one that can be exported, or None."""
    if head is None:
        return Network(encoder)
    if head == "mlm":
        return MaskedLM(encoder)
    return encoder.sequence_classifier(outputs, pooling) if head == "sequence" else encoder.token_classifier(outputs)


def has_mlm_head(ckpt: Checkpoint) -> bool:
    return ckpt.weights.keys() >= {"transform.weight", "bias"}


def load_pretrained_head(network: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """The layers of a fine-tuning head that were pretrained: BERT's pooler, or ModernBERT's first two."""
    for names in (["pooler"], ["transform", "norm"]):
        if hasattr(network, names[0]) and f"{names[0]}.weight" in weights:
            for name in names:
                load_weights(getattr(network, name), weights, f"{name}.")
