"""Import and export, with transformers as the oracle."""

import json
import shutil
from pathlib import Path
from unittest import mock

import pytest
import safetensors.torch
import torch
import transformers
from helpers import PATTERNS, load, read_json, read_jsonl, refused, run
from huggingface_hub.errors import EntryNotFoundError, GatedRepoError

import data
import finetune
import train
from extras import checkpoints as models
from model import MaskedLM
from support import checkpoint, hub
from support.cli import UserError
from support.examples import Example
from support.tokenizer import Tokenizer
from tools import export

WORDS = "[PAD] [unused0] [UNK] [CLS] [SEP] [MASK] the cat had kitten ##s saw , .".split()
HEADS = {
    "MaskedLM": "mlm",
    "SequenceClassification": "sequence",
    "QuestionAnswering": "span",
    "TokenClassification": "token",
    "": None,
}


MODERNBERT = {"local_attention": 8, "num_hidden_layers": 4, "pad_token_id": 0, "classifier_pooling": "mean"}
MODERNBERT |= dict.fromkeys(["bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"])
BIASES = dict.fromkeys(["attention_bias", "mlp_bias", "norm_bias", "classifier_bias"], True) | {"decoder_bias": False}
FAMILIES = {
    "Bert": {},
    "Roberta": {"type_vocab_size": 1},
    "XLMRoberta": {"type_vocab_size": 1},
    "Camembert": {"type_vocab_size": 1},
    "DistilBert": {"hidden_dim": 24},
    "Electra": {"embedding_size": 16},
    "Electra narrow": {"embedding_size": 8},
    "ModernBert": MODERNBERT,
    "ModernBert biased": MODERNBERT | BIASES | {"classifier_pooling": "cls", "global_attn_every_n_layers": 2},
    "ModernBert irregular": MODERNBERT | {"layer_types": ["sliding_attention"] * 3 + ["full_attention"]},
}


def save_stock_model(family, head, corpus, labels=("a", "b", "c"), **saving):
    """A small random model in the folder stock."""
    shape = {"vocab_size": 400, "max_position_embeddings": 40, "initializer_range": 0.2}
    shape |= {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
    shape |= FAMILIES[family]
    family = family.split()[0]
    if head.endswith("Classification"):
        shape["id2label"] = dict(enumerate(labels))
    torch.manual_seed(0)
    model = getattr(transformers, f"{family}For{head}" if head else f"{family}Model")
    network = model(getattr(transformers, f"{family}Config")(**shape))
    for weight in network.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    network.save_pretrained("stock", **saving)
    if shape.get("type_vocab_size") == 1:
        shutil.copy(corpus / "tokenizer.json", "stock")
    else:
        Path("stock/vocab.txt").write_text("\n".join(WORDS))
    if family == "ModernBert":
        tokenizer = transformers.BertTokenizer("stock/vocab.txt", model_input_names=["input_ids", "attention_mask"])
        tokenizer.save_pretrained("stock")


def assert_same_outputs(source, folder, head):
    """From the same texts, through each side's own tokenizer: a padded batch, pairs, and rows of full length."""
    encoder = models.encoder_of(source)
    ours = {
        "MaskedLM": lambda: MaskedLM(encoder),
        "SequenceClassification": lambda: encoder.sequence_classifier(3, source.head.pooling),
        "QuestionAnswering": lambda: encoder.token_classifier(2),
        "TokenClassification": lambda: encoder.token_classifier(3),
        "": lambda: encoder,
    }[head]().eval()
    checkpoint.load_weights(ours, source.weights, "" if head else "encoder.")
    auto = getattr(transformers, f"AutoModelFor{head}" if head else "AutoModel")
    theirs, report = auto.from_pretrained(folder, output_loading_info=True, trust_remote_code=True)
    assert not [name for name in report["missing_keys"] if head or "pooler" not in name]

    length = encoder.config.max_length
    texts = ["The cat.", PATTERNS[0], "the cat " * 600]
    their_tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=True)
    for seconds in (None, texts[::-1]):
        examples = [Example("", text, seconds and seconds[i], 0) for i, text in enumerate(texts)]
        rows = finetune.Classes().features(examples, Tokenizer(source.tokenizer), length, for_training=False)
        inputs = their_tokenizer(texts, seconds, padding=True, truncation=True, max_length=length, return_tensors="pt")
        real = inputs["attention_mask"].bool()
        assert [ids[mask].tolist() for ids, mask in zip(inputs["input_ids"], real, strict=True)] == [
            list(r.ids) for r in rows
        ]
        assert real.size(1) == length
        batch = finetune.collate(rows)
        output, expected = ours(batch.ids, batch.packing, batch.segments), theirs(**inputs)
        expected = torch.stack(expected[:2], -1) if head == "QuestionAnswering" else expected[0]
        output, expected = (output, expected) if output.ndim == 2 else (output[real], expected[real])
        torch.testing.assert_close(output, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("family", FAMILIES)
def test_import_and_export_again(corpus, family, head):
    if family.endswith("irregular") and transformers.__version__ < "5":
        pytest.skip("layer_types came with transformers 5")
    if head and not hasattr(transformers, f"{family.split()[0]}For{head}"):
        pytest.skip("this transformers has no such class")
    save_stock_model(family, head, corpus)
    source = models.load("stock")
    assert source.head.kind == HEADS[head]
    is_roberta = FAMILIES[family].get("type_vocab_size") == 1
    if not is_roberta:  # its stock tokenizer class rebuilds the tokenizer; the export below covers it
        assert_same_outputs(source, "stock", head)
    run(export.main, "stock exported")
    assert_same_outputs(source, "exported", head)
    (exported_class,) = read_json("exported/config.json")["architectures"]
    assert exported_class == ("Roberta" if is_roberta else family.split()[0]) + (f"For{head}" if head else "Model")
    stock, exported = (safetensors.torch.load_file(f"{folder}/model.safetensors") for folder in ("stock", "exported"))
    if is_roberta and head == "MaskedLM":  # transformers 4.48 reads it by this name alone
        assert torch.equal(exported.pop("lm_head.decoder.bias"), stock["lm_head.bias"])
    assert all(torch.equal(weight, stock.get(name, 0 * weight)) for name, weight in exported.items())


@pytest.mark.parametrize(("objective", "head"), [("mlm", "MaskedLM"), ("mlm", ""), ("shuffle_random", "")])
def test_our_checkpoints_export_as_roberta(checkpoints, objective, head):
    run(export.main, checkpoints[objective], "exported")
    assert_same_outputs(models.read(checkpoints[objective]), "exported", head)
    claimed = read_json("exported/config.json")["architectures"]
    assert claimed == ["RobertaForMaskedLM" if objective == "mlm" else "RobertaModel"]
    assert "not empty" in refused(export.main, checkpoints[objective], "exported")


def test_a_fine_tuned_model_exports_with_its_labels(checkpoints, pets):
    for pooling in ("cls", "mean"):
        flags = f"--task custom --data pets --seeds 1 --epochs 1 --save-best --pooling {pooling} --out {pooling}"
        run(finetune.main, flags, "--ckpt", checkpoints["mlm"])
    (best,), (mean,) = Path("cls").rglob("best.pt"), Path("mean").rglob("best.pt")
    run(export.main, best, "exported")
    assert_same_outputs(models.read(best), "exported", "SequenceClassification")
    assert read_json("exported/config.json")["id2label"] == {"0": "Cat", "1": "Dog", "2": "Hen"}
    assert "--encoder-only" in refused(export.main, mean, "other")


def test_pretraining_with_berts_tokenizer_from_scratch_and_from_its_weights(corpus):
    save_stock_model("Bert", "MaskedLM", corpus)
    Path("text.txt").write_text("The cat had kittens. " * 100)
    run(data.main, "text.txt --tokenizer stock")
    flags = "--objective mlm --data corpora/text --seq-len 16 --batch-size 2 --steps 1 --lr 1e-9"
    run(train.main, flags, "--out continued --init stock")
    assert_same_outputs(models.read("continued/day5.pt"), "stock", "MaskedLM")
    run(train.main, flags, "--out fresh --size L1-H16-A2")
    run(export.main, "fresh/day5.pt exported")
    assert_same_outputs(models.read("fresh/day5.pt"), "exported", "MaskedLM")
    texts = Tokenizer(load("fresh/day5.pt")["tokenizer"]).texts()
    assert texts[:11] == [None] * 6 + [" the", " cat", " had", " kitten", "s"]


@pytest.mark.parametrize(("objective", "head"), [("mlm_nsp", "MaskedLM"), ("electra", ""), ("bart", "")])
def test_other_systems_export_their_encoder_with_its_segments(corpus, objective, head):
    run(train.main, f"--objective {objective} --size L1-H16-A2 --seq-len 32 --steps 1 --out run --data", corpus)
    run(export.main, "run/day5.pt exported")
    assert_same_outputs(models.read("run/day5.pt"), "exported", head)
    assert read_json("exported/config.json")["architectures"] == ["RobertaForMaskedLM" if head else "RobertaModel"]


def test_old_names_load_and_a_missing_weight_does_not(corpus):
    save_stock_model("Bert", "MaskedLM", corpus)
    expected, weights = models.load("stock").weights, safetensors.torch.load_file("stock/model.safetensors")
    old = {n.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): w for n, w in weights.items()}
    Path("stock/model.safetensors").unlink()
    torch.save(old, "stock/pytorch_model.bin")
    torch.testing.assert_close(models.load("stock").weights, expected)

    del old["bert.encoder.layer.1.output.dense.bias"]
    torch.save(old, "stock/pytorch_model.bin")
    with pytest.raises(UserError, match="lacks the encoder weight bert.encoder.layer.1.output.dense.bias"):
        models.load("stock")


def test_an_imported_classifiers_label_order_is_respected(corpus, glue):
    vocabulary = dict.fromkeys(WORDS + " ".join(PATTERNS).split())
    for number, labels in enumerate(
        [("CONTRADICTION", "ENTAILMENT", "NEUTRAL"), ("neutral", "contradiction", "entailment")]
    ):
        save_stock_model("Bert", "SequenceClassification", corpus, labels)
        Path("stock/vocab.txt").write_text("\n".join(vocabulary))
        run(finetune.main, f"--task mnli --ckpt stock --eval-only --out out{number} --precision fp32 --data", glue)
        (path,) = Path(f"out{number}").rglob("dev.jsonl")
        pairs = [line.split("\t")[:2] for line in (glue / "MNLI/dev_matched.tsv").read_text().splitlines()[1:]]
        theirs = transformers.pipeline("text-classification", "stock")([{"text": a, "text_pair": b} for a, b in pairs])
        ours = [row["prediction"] for row in read_jsonl(path)]
        assert ours == [one["label"].lower() for one in theirs]
    assert "but rte has" in refused(finetune.main, "--task rte --ckpt stock --eval-only --data", glue)


@pytest.mark.parametrize("arch", ["modern", "modernbert", "electra"])
@pytest.mark.parametrize(("objective", "head"), [("mlm", "MaskedLM"), ("electra", ""), ("mlm_sop", "MaskedLM")])
def test_our_other_encoders_export(pretrain, arch, objective, head):
    path = pretrain("run", f"--objective {objective} --arch {arch} --size L3-H32-A2 --steps 3") / "day5.pt"
    run(export.main, path, "exported")
    assert_same_outputs(models.read(path), "exported", head)


@pytest.mark.parametrize("heads", [1, 4])
def test_convbert_exports_for_unpadded_rows_and_comes_back(pretrain, capsys, heads):
    path = pretrain("run", f"--objective mlm --arch convbert --size L2-H32-A{heads} --steps 3 --lr 0.03") / "day5.pt"
    run(export.main, path, "exported")
    assert "convolves over padding" in capsys.readouterr().err
    ids = torch.randint(5, 200, (2, 20))
    theirs, report = transformers.AutoModelForMaskedLM.from_pretrained("exported", output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    for source in (models.read(path), models.load("exported")):
        ours = MaskedLM(models.encoder_of(source)).eval()
        checkpoint.load_weights(ours, source.weights)
        torch.testing.assert_close(ours(ids, ids > 0), theirs(ids).logits, atol=1e-5, rtol=0)


@pytest.mark.parametrize("arch", ["modern", "modernbert"])
def test_a_fast_model_gives_our_predictions_in_a_pipeline(corpus, pets, glue, capsys, arch):
    shape = f"--arch {arch} --size L2-H32-A2 --seq-len 32 --batch-size 8"
    run(train.main, shape, "--recipe fast --steps 5 --out run --data", corpus)
    flags = "--ckpt run/day5.pt --seeds 1 --save-best --precision fp32 --out out"
    run(finetune.main, flags, "--task custom --data pets")
    run(finetune.main, flags, "--task stsb --epochs 1 --data", glue)
    assert "cannot be exported" not in capsys.readouterr().err
    assert read_json("out/results.json")["tasks"]["custom"]["mean"] == 100

    texts = [line.split(",")[0] for line in (pets / "dev.csv").read_text().splitlines()[1:]]
    pairs = [line.split("\t") for line in (glue / "STS-B/dev.tsv").read_text().splitlines()[1:]]
    pairs = [{"text": first, "text_pair": second} for first, second, _ in pairs]
    for task, inputs, key in [("custom", texts, "label"), ("stsb", pairs, "score")]:
        (folder,) = Path("out", task).glob("*/seed1")
        run(export.main, folder / "best.pt", task)
        ours = [row["prediction"] for row in read_jsonl(folder / "dev.jsonl")]
        theirs = transformers.pipeline("text-classification", task, trust_remote_code=True)(inputs, batch_size=8)
        assert [one[key] for one in theirs] == pytest.approx(ours, abs=1e-4)


@pytest.mark.parametrize(
    ("pretraining", "tuning", "reason"),
    [
        ("--arch convbert", "", "another classifier"),
        ("--arch modernbert --size L1-H6-A2", "", "cannot split"),
        ("", "--pooling mean", "pools by the mean"),
    ],
)
def test_what_cannot_be_exported_is_said_before_it_is_trained(
    pretrain, pets, capsys, monkeypatch, pretraining, tuning, reason
):
    pretrain("run", f"--steps 1 {pretraining}")
    said_before = []
    monkeypatch.setattr(finetune, "loop", lambda *_: said_before.append(capsys.readouterr().err) or [])
    run(finetune.main, "--task custom --data pets --ckpt run/day5.pt --seeds 1 --save-best", tuning)
    assert reason in said_before[0]
    assert reason in refused(export.main, next(Path("run").rglob("best.pt")), "exported")
    assert not Path("exported").exists()


def test_shards_give_the_whole_files_weights(corpus):
    save_stock_model("Bert", "MaskedLM", corpus)
    whole = models.load("stock")
    shutil.rmtree("stock")
    save_stock_model("Bert", "MaskedLM", corpus, max_shard_size=9000)
    torch.testing.assert_close(models.load("stock").weights, whole.weights)
    lost, *others = sorted(Path("stock").glob("*.safetensors"))
    lost.unlink()
    assert others and lost.name in refused(export.main, "stock exported")


@pytest.mark.parametrize("family", ["ModernBert", "Electra narrow"])
def test_pretraining_goes_on_from_a_published_model_at_the_rate_of_its_size(corpus, capsys, family):
    save_stock_model(family, "MaskedLM", corpus)
    Path("text.txt").write_text("The cat had kittens. " * 100)
    run(data.main, "text.txt --tokenizer stock")
    flags = "--data corpora/text --seq-len 16 --batch-size 2 --steps 1 --init stock --precision fp32"
    for recipe, lr in {"paper": 3e-4, "fast": 9e-4}.items():
        run(train.main, flags, f"--objective mlm --recipe {recipe} --out {recipe}")
        trained = load(f"{recipe}/day5.pt")
        assert trained["settings"]["lr"] == lr
        torch.testing.assert_close(trained["model"], models.load("stock").weights, atol=5 * lr, rtol=0)
    assert load("paper/day5.pt")["settings"]["dropout"] == models.load("stock").config.dropout
    assert "fresh" not in capsys.readouterr().err
    run(train.main, flags, "--objective electra --out other")
    assert "the head starts from fresh weights" in capsys.readouterr().err
    if family == "Electra narrow":
        assert "narrower" in refused(train.main, flags, "--objective bart")


def test_a_modernbert_classifier_starts_from_the_masked_lm_head_and_pools_as_it_says(corpus, pets):
    save_stock_model("ModernBert", "MaskedLM", corpus)
    run(finetune.main, "--task custom --data pets --ckpt stock --seeds 1 --epochs 1 --lr 1e-9 --save-best --out out")
    best = models.read(next(Path("out").rglob("best.pt")))
    for name in ("transform.weight", "norm.weight"):
        torch.testing.assert_close(best.weights[name], models.load("stock").weights[name])
    assert best.head.pooling == "mean"


def test_what_a_sentence_transformer_leaves_behind_is_said(corpus, capsys):
    save_stock_model("Bert", "", corpus)
    Path("stock/modules.json").write_text("[]")
    run(export.main, "stock exported")
    assert "pooling, its normalisation and its length limit are left behind" in capsys.readouterr().err


@pytest.fixture
def fetched(monkeypatch):
    """The folder stock stands in for a model on the Hub. Yields the names of the files downloaded."""
    names = []

    def download(repo, name, **options):
        Path("cache").mkdir(exist_ok=True)
        if not Path("stock", name).exists():
            raise EntryNotFoundError("404")
        names.append(name)
        return shutil.copy(Path("stock", name), "cache")

    monkeypatch.setattr(hub, "answers", lambda: True)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    return names


def test_one_form_of_the_weights_is_downloaded(corpus, fetched):
    save_stock_model("Bert", "MaskedLM", corpus, max_shard_size=9000)
    Path("stock/pytorch_model.bin").write_text("the same again")
    assert models.load("some/model").hash == models.load("stock").hash
    assert "pytorch_model.bin" not in fetched


@pytest.mark.parametrize(
    ("change", "message"),
    [({"model_type": "deberta"}, "is a deberta model"), ({"tokenizer_class": "MecabTokenizer"}, "MecabTokenizer")],
)
def test_an_unsupported_model_is_refused_before_its_weights_are_downloaded(corpus, fetched, change, message):
    save_stock_model("Bert", "MaskedLM", corpus)
    Path("stock/config.json").write_text(json.dumps(read_json("stock/config.json") | change))
    assert message in refused(export.main, "some/model exported")
    assert set(fetched) == {"config.json", "vocab.txt"}


def test_a_gated_model_names_the_login(fetched, monkeypatch):
    def refuse(*arguments, **options):
        raise GatedRepoError("401", response=mock.Mock(headers={}))

    monkeypatch.setattr("huggingface_hub.hf_hub_download", refuse)
    assert "hf auth login" in refused(export.main, "some/model exported")
