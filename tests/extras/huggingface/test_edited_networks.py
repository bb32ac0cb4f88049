"""An edit to the network holds under both recipes, and an export goes by what the network computes."""

import dataclasses
import json
import shutil
from pathlib import Path

import onnxruntime
import pytest
import tokenizers
import torch
import torch.nn.functional as F
from helpers import ROOT, SMALL, load, log_of, only, read_json, read_jsonl, refused, run

import finetune
import model
import train
from extras import checkpoints as models
from extras.encoders import ENCODERS
from extras.huggingface import exporting, families, stock
from support import checkpoint, identity
from tools import export

ATTENTION = model.attention


def with_relu(patch):
    patch.setattr(model.Layer, "feed_forward", lambda self, x: self.down(F.relu(self.up(x))))


def with_sharper_attention(patch):
    patch.setattr(model, "attention", lambda qkv, *rest: ATTENTION(2 * qkv, *rest) / 2)
    patch.setattr(model, "KERNELS_EQUAL_ATTENTION", model.kernels_equal_attention())


def with_tanh_gelu(patch):
    patch.setattr(model.Layer, "feed_forward", lambda self, x: self.down(F.gelu(self.up(x), approximate="tanh")))


def with_a_window(patch):
    def attend(self, x, packing, rotate=lambda qkv: qkv):
        return model.self_attention(rotate(self.qkv(x)), packing, self.heads, self.dropout, reach=256)

    patch.setattr(model.Layer, "attend", attend)


@pytest.fixture(autouse=True)
def nothing_remembered():
    yield
    stock.small_outputs.cache_clear()


@pytest.mark.parametrize("edit", [with_relu, with_sharper_attention])
@pytest.mark.parametrize("recipe", ["paper", "fast"])
def test_an_edit_trains_and_never_passes_for_a_stock_class_even_once_it_is_undone(pretrain, monkeypatch, edit, recipe):
    flags = f"--steps 6 --days 1 --dropout 0 --lr 1e-2 --recipe {recipe}"
    plain = log_of(pretrain("plain", flags))[-1]
    with monkeypatch.context() as patch:
        edit(patch)
        stock.small_outputs.cache_clear()
        edited = log_of(pretrain("edited", flags))[-1]
        assert all(abs(edited[name] - plain[name]) > 1e-6 for name in ("loss", "val_loss"))
        assert "edited the encoder" in refused(export.main, "edited/day1.pt exported")
        assert "trained as another network" in refused(export.main, "plain/day1.pt exported --onnx")
    assert "trained as another network" in refused(export.main, "edited/day1.pt exported --onnx")
    assert not Path("exported").exists()


def is_stock(family, head=None, pooling="cls"):
    return stock.is_unchanged(family, ENCODERS[family.arch].config_type(1, 1, 1, 1, 1), head, pooling)


def test_the_shipped_networks_are_the_stock_ones_with_room_for_other_rounding(monkeypatch):
    monkeypatch.setattr(stock, "TOLERANCE", stock.TOLERANCE / 2)
    assert model.KERNELS_EQUAL_ATTENTION
    assert all(is_stock(family, *head) for family in families.FAMILIES.values() for head in stock.HEADS)


@pytest.mark.parametrize("edit", [with_tanh_gelu, with_a_window])
def test_a_slight_edit_shows_too(monkeypatch, edit):
    edit(monkeypatch)
    stock.small_outputs.cache_clear()
    assert not is_stock(families.BERT) and not is_stock(families.MODERN) and is_stock(families.MODERNBERT)


def test_an_edited_head_leaves_the_encoder_free_to_go(pretrain, monkeypatch):
    monkeypatch.setattr(model.MaskedLM, "wide_head", lambda self, x: F.linear(x, self.encoder.tokens.weight, self.bias))
    stock.small_outputs.cache_clear()
    pretrain("run", "--steps 1 --days 1 --objective mlm")
    assert "edited the head" in refused(export.main, "run/day1.pt exported")
    run(export.main, "run/day1.pt exported --encoder-only")
    assert read_json("exported/config.json")["architectures"] == ["RobertaModel"]


def test_a_head_that_the_fine_tuner_was_edited_to_build_is_not_exported_as_ours(tune, pets, monkeypatch):
    def with_relu(self, encoder, classes, pooling):
        return model.SequenceClassifier(encoder, len(classes), pooling, "relu")

    monkeypatch.setattr(finetune.Classes, "network", with_relu)
    tune("--task custom --save-best --data", pets)
    assert "trained as another network" in refused(export.main, only("out/**/best.pt"), "exported")


def test_a_harmless_edit_exports_before_and_after_it_is_undone(checkout, corpus):
    checkout.edit("model.py", "    norm_eps: float = 1e-5\n", "    norm_eps: float = 1e-5\n    unused: int = 3\n")
    checkout.edit("extras/encoders/convbert.py", "SPAN = 9", "SPAN = 7")
    assert "the encoder is in model.py" in checkout.run("train", SMALL, "--steps 1 --days 1 --out run --data", corpus)
    assert "wrote a RobertaModel" in checkout.run("tools.export", "run/day1.pt before")
    run(export.main, "run/day1.pt after")
    assert read_json("before/config.json") == read_json("after/config.json")


def test_an_edited_classifier_is_served_from_onnx(checkout, corpus, pets, checkpoints):
    checkout.edit("model.py", "F.gelu(self.up(x))", "F.relu(self.up(x))")
    said = checkout.run("train", SMALL, "--recipe fast --lr 1e-2 --steps 3 --days 1 --out run --data", corpus)
    assert "the encoder is in extras/encoders/modern.py" in said
    flags = "--task custom --data pets --ckpt run/day1.pt --seeds 1 --epochs 1 --save-best --out out"
    assert "not in transformers" in checkout.run("finetune", flags)
    run(export.main, checkpoints["mlm"], "exported")
    said = checkout.run("tools.export", only("out/**/best.pt"), "exported --onnx --overwrite")
    assert "edited the encoder" in said
    assert {path.name for path in Path("exported").iterdir()} == {
        "model.onnx",
        "tokenizer.json",
        "tokenizer_config.json",
    }

    session = onnxruntime.InferenceSession("exported/model.onnx")
    labels = json.loads(session.get_modelmeta().custom_metadata_map["labels"])
    text = Path("pets/dev.csv").read_text().splitlines()[1].split(",")[0]
    encoded = tokenizers.Tokenizer.from_file("exported/tokenizer.json").encode(text)
    inputs = {"input_ids": encoded.ids, "attention_mask": encoded.attention_mask, "token_type_ids": encoded.type_ids}
    (logits,) = session.run(None, {name: [values] for name, values in inputs.items()})
    probabilities = torch.tensor(logits[0]).softmax(0)
    ours = read_jsonl(only("out/**/dev.jsonl"))[0]
    assert labels[probabilities.argmax()] == ours["prediction"]
    assert float(probabilities.max()) == pytest.approx(ours["probability"], abs=1e-5)


def test_a_checkpoint_with_no_outputs_goes_by_the_hashes_of_its_own_encoder(monkeypatch):
    shutil.copy(ROOT / "tests/fixtures/releases/0725df2/paper/last.pt", "old.pt")
    old = models.read(Path("old.pt"))
    for name in ("model.py", "extras/encoders/convbert.py"):
        checkpoint.write(Path(f"{Path(name).stem}.pt"), dataclasses.replace(old, code=old.code | {name: "abc"}))
    run(export.main, "convbert.pt exported")
    assert "make model.py as it was" in refused(export.main, "model.pt refused")
    with_relu(monkeypatch)
    stock.small_outputs.cache_clear()
    assert "trained as another network" in refused(export.main, "old.pt refused --onnx")


def test_loading_says_so_only_if_the_encoder_gives_other_outputs(checkpoints, monkeypatch, capsys):
    monkeypatch.setattr(identity, "todays_edits", lambda: {"model.py": "abc"})
    assert exporting.head_of(models.load(str(checkpoints["mlm"]))) == "mlm" and not capsys.readouterr().err
    with_relu(monkeypatch)
    models.load(str(checkpoints["mlm"]))
    assert "its weights give other outputs" in capsys.readouterr().err


def test_a_network_that_cannot_give_its_outputs_is_still_saved(corpus, monkeypatch):
    monkeypatch.delattr(model.MaskedLM, "head")
    run(train.main, SMALL, "--objective mlm --steps 1 --days 1 --out run --data", corpus)
    assert load("run/day1.pt")["outputs"] == {}
