"""Scores, several labels and tags: their metrics, learning them, and their exported models."""

import json
import random
from pathlib import Path

import pytest
import seqeval.metrics
import torch
import transformers
from helpers import CREATURES, only, read_jsonl, run
from sklearn import metrics
from sklearn.preprocessing import MultiLabelBinarizer

import finetune
from extras.finetuning import kinds
from extras.finetuning import metrics as own_metrics
from objectives import IGNORE
from support import tokenizer as tokenizers
from support.cli import UserError
from support.examples import Example
from tools import export


def test_a_mean_error_is_in_the_users_units_and_a_correlation_in_points():
    scores = [kinds.AnyRange.score(metric, [1, 2, 3], [2, 3, 4]) for metric in ("spearman", "mean_error")]
    assert scores == pytest.approx([100, 1])


pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.UndefinedMetricWarning")
LEARN = "--task custom --data task.jsonl --epochs 40 --lr 3e-3 --eval-every 999 --save-best --predictions new.jsonl"
LABEL = "--task custom --data task.jsonl --eval-only --predictions all.jsonl"


@pytest.mark.parametrize("seed", range(10))
def test_metrics_equal_scikit_learns(seed):
    rng = random.Random(seed)
    ours, true = ([rng.sample(CREATURES, rng.randint(0, 2)) for _ in range(9)] for _ in range(2))
    binary = MultiLabelBinarizer().fit(ours + true).transform
    assert own_metrics.micro_f1(ours, true) == pytest.approx(
        metrics.f1_score(binary(true), binary(ours), average="micro")
    )
    assert own_metrics.labels_macro_f1(ours, true) == pytest.approx(
        metrics.f1_score(binary(true), binary(ours), average="macro")
    )
    ours, true = ([rng.gauss(0, 50) for _ in range(9)] for _ in range(2))
    assert own_metrics.mean_error(ours, true) == pytest.approx(metrics.mean_absolute_error(true, ours))


@pytest.mark.parametrize("prefixes", ["BI", "BIES"])
@pytest.mark.parametrize("seed", range(5))
def test_entity_f1_equals_seqevals_on_ill_formed_tags_too(seed, prefixes):
    rng = random.Random(seed)
    names = ["O", *(f"{prefix}-{kind}" for prefix in prefixes for kind in ("person", "creative-work"))]
    true = [rng.choices(names, k=rng.randint(1, 8)) for _ in range(60)]
    ours = [[tag if rng.random() < 0.7 else rng.choice(names) for tag in sentence] for sentence in true]
    assert own_metrics.entity_f1(ours, true) == pytest.approx(seqeval.metrics.f1_score(true, ours))
    assert own_metrics.word_accuracy(ours, true) == pytest.approx(seqeval.metrics.accuracy_score(true, ours))


@pytest.mark.parametrize("seed", range(3))
def test_bmes_tags_are_scored_as_bioes_tags_are(seed):
    rng = random.Random(seed)
    ours, true = ([rng.choices(["O", "B-X", "I-X", "E-X", "S-X", "B-Y"], k=8) for _ in range(40)] for _ in range(2))
    bmes = [[[tag.replace("I-", "M-") for tag in sentence] for sentence in side] for side in (ours, true)]
    assert own_metrics.entity_f1(*bmes) == pytest.approx(seqeval.metrics.f1_score(true, ours))
    assert own_metrics.entities([list("BMESBE")]) == {(0, 0, 2, ""), (0, 3, 3, ""), (0, 4, 5, "")}


def test_a_long_sentence_loses_no_word(corpus):
    sentence = ["cat", "unheard-of" * 30, "", *CREATURES * 9]
    example = Example("0", "\n".join(sentence), None, ["ab"[place % 2] for place in range(len(sentence))])
    rows = kinds.Tags(["a", "b"]).features([example], tokenizers.load(corpus), 16, for_training=True)
    assert max(len(row.ids) for row in rows) == 16
    assert ["ab"[row.target[first]] for row in rows for first in row.firsts] == example.label
    assert all(IGNORE not in row.target[1 : len(row.ids) - 1] for row in rows)  # every piece is trained


@pytest.fixture
def learnt(tune):
    """After training on what `row_of` makes of three creatures: the scores, the predicted rows, and the stock model."""

    def learnt(row_of, flags, head):
        rng = random.Random(0)
        Path("task.jsonl").write_text("".join(json.dumps(row_of(rng.sample(CREATURES, 3))) + "\n" for _ in range(150)))
        (one,) = tune(LEARN, flags)["tasks"]["custom"]["runs"]
        rows = read_jsonl("new.jsonl")
        best = only("out/*/*/*/best.pt")
        run(export.main, best, "exported")
        for model in (best, "exported"):  # each labels the whole file as it did the held-out rows
            run(finetune.main, LABEL, "--precision fp32 --ckpt", model)
            again = {json.dumps(row[next(iter(row))]): row for row in read_jsonl("all.jsonl")}
            for row in rows:
                assert again[json.dumps(row[next(iter(row))])]["prediction"] == pytest.approx(row["prediction"])
        stock = getattr(transformers, f"AutoModelFor{head}").from_pretrained("exported").requires_grad_(False)
        return one["scores"], rows, stock, transformers.AutoTokenizer.from_pretrained("exported")

    return learnt


def test_scores_are_learnt_and_exported_in_their_own_units(learnt):
    def row_of(three):
        return {"text": " ".join(three), "label": 1900 + 20 * CREATURES.index(three[0])}

    found, rows, stock, tokenizer = learnt(row_of, "--kind score", "SequenceClassification")
    assert found["spearman"] > 90 and found["pearson"] > 90
    errors = [abs(row["prediction"] - row["label"]) for row in rows]
    assert found["mean_error"] == pytest.approx(sum(errors) / len(errors)) and 0 < found["mean_error"] < 10
    for row in rows:
        assert float(stock(**tokenizer(row["text"], return_tensors="pt")).logits) == pytest.approx(row["prediction"])

    run(finetune.main, LABEL, "--precision bf16 --ckpt exported")  # near 1900, bf16 can only count in steps of 8
    in_bf16 = {row["text"]: row["prediction"] for row in read_jsonl("all.jsonl")}
    assert [in_bf16[row["text"]] for row in rows] == pytest.approx([row["prediction"] for row in rows], abs=1)


def test_several_labels_are_learnt_and_exported(learnt, tune):
    def row_of(three):
        return {"text": " " + " ".join(three), "labels": [name for name in three if name in ("cat", "dog", "hen")]}

    found, rows, stock, tokenizer = learnt(row_of, "--epochs 80", "SequenceClassification")
    assert found["micro_f1"] > 90 and found["macro_f1"] > 90
    assert stock.config.problem_type == "multi_label_classification"
    for row in rows:
        shares = stock(**tokenizer(row["text"].strip(), return_tensors="pt")).logits[0].sigmoid().tolist()
        given = {stock.config.id2label[number]: share for number, share in enumerate(shares) if share > 0.5}
        assert given == pytest.approx(dict(zip(row["prediction"], row["probability"], strict=True)), abs=1e-4)
    with pytest.raises(UserError, match="fine-tuned for --kind labels"):
        tune("--task custom --data task.jsonl --eval-only --kind class --ckpt exported")


def test_tags_are_learnt_and_exported(learnt):
    def row_of(three):
        return {"tokens": three, "tags": [{"cat": "B-PET", "dog": "B-PET", "owl": "B-BIRD"}.get(w, "O") for w in three]}

    found, rows, stock, tokenizer = learnt(row_of, "", "TokenClassification")
    assert found == {"entity_f1": 100, "accuracy": 100}
    for row in rows:
        inputs = tokenizer(" ".join(row["tokens"]), return_tensors="pt")
        shares, numbers = (
            stock(**inputs).logits[0, [inputs.word_to_tokens(word).start for word in range(3)]].softmax(1).max(1)
        )
        assert [stock.config.id2label[number] for number in numbers.tolist()] == row["prediction"]
        torch.testing.assert_close(shares, torch.tensor(row["probability"]))
