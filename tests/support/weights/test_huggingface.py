"""Import and export, with transformers as the oracle."""

import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers
from helpers import PATTERNS, load, read_json, refused, run

import data
import finetune
import train
from model import MaskedLM, SequenceClassifier, TokenClassifier
from support.cli import UserError
from support.corpus.tokenizer import Tokenizer
from support.runtime import Runtime
from support.seams.kind import Example
from support.weights import checkpoint, pretrained
from tools import export

WORDS = [
    "[PAD]",
    "[unused0]",
    "[UNK]",
    "[CLS]",
    "[SEP]",
    "[MASK]",
    "the",
    "cat",
    "had",
    "kitten",
    "##s",
    "saw",
    ",",
    ".",
]
HEADS = {"MaskedLM": "mlm", "SequenceClassification": "sequence", "QuestionAnswering": "span", "": None}


def save_stock_model(family, head, corpus, labels=("a", "b", "c")):
    """A small random model in the folder stock."""
    shape = {"vocab_size": 400, "max_position_embeddings": 40, "initializer_range": 0.2}
    shape |= {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    shape |= {"hidden_dim" if family == "DistilBert" else "intermediate_size": 24}
    if head == "SequenceClassification":
        shape["id2label"] = dict(enumerate(labels))
    torch.manual_seed(0)
    model = getattr(transformers, f"{family}For{head}" if head else f"{family}Model")
    network = model(getattr(transformers, f"{family}Config")(**shape, type_vocab_size=1 if family == "Roberta" else 2))
    for weight in network.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    network.save_pretrained("stock")
    if family == "Roberta":
        shutil.copy(corpus / "tokenizer.json", "stock")
    else:
        Path("stock/vocab.txt").write_text("\n".join(WORDS))


def assert_same_outputs(source, folder, head):
    """From the same texts, through each side's own tokenizer: a padded batch, pairs, and rows of full length."""
    encoder = checkpoint.encoder_of(source)
    activation = "tanh" if encoder.config.segments else "relu"
    ours = {
        "MaskedLM": lambda: MaskedLM(encoder),
        "SequenceClassification": lambda: SequenceClassifier(encoder, 3, "cls", activation),
        "QuestionAnswering": lambda: TokenClassifier(encoder, 2),
        "": lambda: encoder,
    }[head]().eval()
    checkpoint.load_weights(ours, source.weights, "" if head else "encoder.")
    auto = getattr(transformers, f"AutoModelFor{head}" if head else "AutoModel")
    theirs, report = auto.from_pretrained(folder, output_loading_info=True)
    assert not [name for name in report["missing_keys"] if head or "pooler" not in name]

    length = encoder.config.max_length
    texts = ["The cat.", PATTERNS[0], "the cat " * 600]
    their_tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    for seconds in (None, texts[::-1]):
        examples = [Example("", text, seconds and seconds[i], 0) for i, text in enumerate(texts)]
        rows = finetune.Classes().rows(examples, Tokenizer(source.tokenizer), length, for_training=False)
        inputs = their_tokenizer(texts, seconds, padding=True, truncation=True, max_length=length, return_tensors="pt")
        real = inputs["attention_mask"].bool()
        assert [ids[mask].tolist() for ids, mask in zip(inputs["input_ids"], real, strict=True)] == [
            r.ids for r in rows
        ]
        assert real.size(1) == length
        output, expected = finetune.forward(ours, finetune.pad(rows), Runtime("cpu", "fp32")), theirs(**inputs)
        expected = torch.stack(expected[:2], -1) if head == "QuestionAnswering" else expected[0]
        output, expected = (output, expected) if output.ndim == 2 else (output[real], expected[real])
        torch.testing.assert_close(output, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("family", ["Bert", "Roberta", "DistilBert"])
def test_import_and_export_again(corpus, family, head):
    save_stock_model(family, head, corpus)
    source = pretrained.load("stock")
    assert source.head.kind == HEADS[head]
    if family != "Roberta":  # its stock tokenizer class rebuilds the tokenizer; the export below covers it
        assert_same_outputs(source, "stock", head)
    run(export.main, "stock exported")
    assert_same_outputs(source, "exported", head)
    assert read_json("exported/config.json")["architectures"] == read_json("stock/config.json")["architectures"]
    stock, exported = (safetensors.torch.load_file(f"{folder}/model.safetensors") for folder in ("stock", "exported"))
    assert all(torch.equal(weight, stock[name]) for name, weight in exported.items())


@pytest.mark.parametrize(("objective", "head"), [("mlm", "MaskedLM"), ("mlm", ""), ("shuffle_random", "")])
def test_our_checkpoints_export_as_roberta(checkpoints, objective, head):
    run(export.main, checkpoints[objective], "exported")
    assert_same_outputs(checkpoint.read(checkpoints[objective]), "exported", head)
    claimed = read_json("exported/config.json")["architectures"]
    assert claimed == ["RobertaForMaskedLM" if objective == "mlm" else "RobertaModel"]
    assert "not empty" in refused(export.main, checkpoints[objective], "exported")


def test_a_fine_tuned_model_exports_with_its_labels(checkpoints, pets):
    for pooling in ("cls", "mean"):
        flags = f"--task custom --data pets --seeds 1 --epochs 1 --save-best --pooling {pooling} --out {pooling}"
        run(finetune.main, flags, "--ckpt", checkpoints["mlm"])
    (best,), (mean,) = Path("cls").rglob("best.pt"), Path("mean").rglob("best.pt")
    run(export.main, best, "exported")
    assert_same_outputs(checkpoint.read(best), "exported", "SequenceClassification")
    assert read_json("exported/config.json")["id2label"] == {"0": "Cat", "1": "Dog", "2": "Hen"}
    assert "--encoder-only" in refused(export.main, mean, "other")


def test_pretraining_with_berts_tokenizer_from_scratch_and_from_its_weights(corpus):
    save_stock_model("Bert", "MaskedLM", corpus)
    Path("text.txt").write_text("The cat had kittens. " * 100)
    run(data.main, "text.txt --tokenizer stock")
    flags = "--objective mlm --data corpora/text --seq-len 16 --batch-size 2 --steps 1 --lr 1e-9"
    run(train.main, flags, "--out continued --init stock")
    assert_same_outputs(checkpoint.read("continued/day5.pt"), "stock", "MaskedLM")
    run(train.main, flags, "--out fresh --size L1-H16-A2")
    run(export.main, "fresh/day5.pt exported")
    assert_same_outputs(checkpoint.read("fresh/day5.pt"), "exported", "MaskedLM")
    texts = Tokenizer(load("fresh/day5.pt")["tokenizer"]).texts()
    assert texts[:11] == [None] * 6 + [" the", " cat", " had", " kitten", "s"]


@pytest.mark.parametrize(("objective", "head"), [("mlm_nsp", "MaskedLM"), ("electra", ""), ("bart", "")])
def test_other_systems_export_their_encoder_with_its_segments(corpus, objective, head):
    run(train.main, f"--objective {objective} --size L1-H16-A2 --seq-len 32 --steps 1 --out run --data", corpus)
    run(export.main, "run/day5.pt exported")
    assert_same_outputs(checkpoint.read("run/day5.pt"), "exported", head)
    assert read_json("exported/config.json")["architectures"] == ["RobertaForMaskedLM" if head else "RobertaModel"]


def test_old_names_load_and_a_missing_weight_does_not(corpus):
    save_stock_model("Bert", "MaskedLM", corpus)
    expected, weights = pretrained.load("stock").weights, safetensors.torch.load_file("stock/model.safetensors")
    old = {n.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): w for n, w in weights.items()}
    Path("stock/model.safetensors").unlink()
    torch.save(old, "stock/pytorch_model.bin")
    torch.testing.assert_close(pretrained.load("stock").weights, expected)

    del old["bert.encoder.layer.1.output.dense.bias"]
    torch.save(old, "stock/pytorch_model.bin")
    with pytest.raises(UserError, match="lacks the encoder weight bert.encoder.layer.1.output.dense.bias"):
        pretrained.load("stock")


def test_an_imported_classifiers_label_order_is_respected(corpus, glue):
    for number, labels in enumerate(
        [("CONTRADICTION", "ENTAILMENT", "NEUTRAL"), ("neutral", "contradiction", "entailment")]
    ):
        save_stock_model("Bert", "SequenceClassification", corpus, labels)
        run(finetune.main, f"--task mnli --ckpt stock --eval-only --out out{number} --precision fp32 --data", glue)
        (path,) = Path(f"out{number}").rglob("dev.jsonl")
        pairs = [line.split("\t")[:2] for line in (glue / "MNLI/dev_matched.tsv").read_text().splitlines()[1:]]
        theirs = transformers.pipeline("text-classification", "stock")([{"text": a, "text_pair": b} for a, b in pairs])
        ours = [json.loads(line)["prediction"] for line in path.read_text().splitlines()]
        assert ours == [one["label"].lower() for one in theirs]
    assert "but rte has" in refused(finetune.main, "--task rte --ckpt stock --eval-only --data", glue)
