"""ONNX Runtime gives our outputs, at other batch sizes and lengths than the export saw. Each export takes seconds."""

import dataclasses
import os
import sys
from pathlib import Path

import onnxruntime
import pytest
import torch
import transformers
from helpers import PATTERNS, ROOT, run

from extras import checkpoints as models
from extras.encoders import ENCODERS
from extras.encoders.modernbert import ModernBertConfig
from model import Config, MaskedLM
from support import checkpoint
from support.checkpoint import Head
from tools import export

SHAPE = Config.of_size("L1-H12-A2", 400)
LOCAL = dataclasses.replace(ModernBertConfig.fresh(SHAPE), local_layers=(0,), reach=4)
CASES = {
    "modern": (Config.of_size("L1-H10-A2", 400), "mlm", MaskedLM),  # its heads are of an odd size
    "modernbert": (LOCAL, "sequence", lambda encoder: encoder.sequence_classifier(2, "cls")),
    "convbert": (SHAPE, "span", lambda encoder: encoder.token_classifier(2)),
}


@pytest.mark.parametrize("arch", CASES)
def test_the_graph_gives_our_outputs(checkpoints, capfd, arch):
    config, head, with_head = CASES[arch]
    stored = models.read(checkpoints["mlm"])
    ours = with_head(ENCODERS[arch](dataclasses.replace(config, vocab_size=stored.config.vocab_size)))
    for weight in ours.eval().parameters():
        weight.data += 0.2 * torch.randn_like(weight)
    about = {"arch": arch, "config": ours.encoder.config, "head": Head(head, labels=["a", "b"], pooling="cls")}
    checkpoint.write(Path("ours.pt"), dataclasses.replace(stored, **about, weights={}).with_weights_of(ours))
    run(export.main, "ours.pt exported --onnx")
    assert "aten" not in "".join(capfd.readouterr())  # torch prints a graph that it had to trace a second time

    for path in Path("exported").iterdir():
        assert not any(os.fsencode(folder) in path.read_bytes() for folder in (ROOT, sys.prefix, Path.cwd())), path

    session = onnxruntime.InferenceSession("exported/model.onnx")
    tokenizer = transformers.AutoTokenizer.from_pretrained("exported", trust_remote_code=True)
    for texts in (["cat"], [*PATTERNS, "hen"]):
        inputs = tokenizer(texts, texts, padding=True, return_tensors="pt")
        (logits,) = session.run(["logits"], {name: one.numpy() for name, one in inputs.items()})
        expected = ours(inputs["input_ids"], inputs["attention_mask"], inputs.get("token_type_ids"))
        torch.testing.assert_close(torch.tensor(logits), expected, atol=1e-4, rtol=0)
