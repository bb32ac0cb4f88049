"""tools.export --onnx: our own network as an ONNX graph, for any encoder, with a free batch size and length."""

import logging
import warnings
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import nn

from extras import checkpoints
from model import MaskedLM
from support import checkpoint
from support.checkpoint import Checkpoint
from support.cli import UserError


def check_installed() -> None:
    if not (find_spec("onnx") and find_spec("onnxscript")):
        raise UserError("--onnx needs an extra: pip install onnx onnxscript")


def network_of(ckpt: Checkpoint, head: str | None) -> nn.Module:
    encoder = checkpoints.encoder_of(ckpt)
    if head is None:
        return encoder
    if head == "mlm":
        return checkpoint.load_weights(MaskedLM(encoder), ckpt.weights)
    outputs = len(ckpt.weights["output.bias"])
    if head == "sequence":
        pooling = ckpt.head.pooling or ckpt.defaults.pooling
        return checkpoint.load_weights(encoder.sequence_classifier(outputs, pooling), ckpt.weights)
    return checkpoint.load_weights(encoder.token_classifier(outputs), ckpt.weights)


def write(ckpt: Checkpoint, head: str | None, input_names: Sequence[str], path: Path) -> None:
    """`input_names` are the tokenizer's, in the order of our encoders' arguments: ids, mask and perhaps segments."""
    example = tuple(torch.ones(2, 4, dtype=torch.long) for _ in input_names)
    shape = {0: torch.export.Dim("batch"), 1: torch.export.Dim("tokens")}
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it lists the operators of packages that are missing
    with warnings.catch_warnings(action="ignore"):  # which are about torch's own insides
        program = torch.onnx.export(
            network_of(ckpt, head).eval(),
            example,
            input_names=input_names,
            output_names=["logits" if head else "last_hidden_state"],
            dynamic_shapes=[shape for _ in example],
            verbose=False,
        )
    assert program
    program.save(path)  # with the weights in model.onnx.data, if they pass the 2 GB that the format holds
