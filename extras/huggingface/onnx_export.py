"""tools.export --onnx: our own network as an ONNX graph, for any encoder, with a free batch size and length."""

import json
import logging
import warnings
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

import torch

from model import Network
from support.cli import UserError


def check_installed() -> None:
    if not all(map(find_spec, ["onnx", "onnxscript", "onnx_ir"])):
        raise UserError("--onnx needs an extra: pip install --upgrade onnx onnxscript")


def write(network: Network, head: str | None, labels: list[str] | None, input_names: Sequence[str], path: Path) -> None:
    """`input_names` are the tokenizer's, in the order of our encoders' arguments: ids, mask and perhaps segments."""
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass

    example = tuple(torch.ones(2, 4, dtype=torch.long) for _ in input_names)
    shape = {0: torch.export.Dim("batch"), 1: torch.export.Dim("tokens")}
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it lists the operators of packages that are missing
    with warnings.catch_warnings(action="ignore"):  # which are about torch's own insides
        program = torch.onnx.export(
            network if head else network.encoder,
            example,
            input_names=input_names,
            output_names=["logits" if head else "last_hidden_state"],
            dynamic_shapes=[shape for _ in example],
            verbose=False,
        )
    assert program
    ClearMetadataAndDocStringPass()(program.model)  # torch gives each node a traceback, with this machine's paths
    if head and labels:
        program.model.metadata_props["labels"] = json.dumps(labels)
    program.save(path)  # with the weights in model.onnx.data, if they pass the 2 GB that the format holds
