"""An export is the model that was trained: in transformers' usual call, and when it is read again here."""

import json
import random
import shutil
import unicodedata
from pathlib import Path

import pytest
import torch
import transformers
from helpers import CREATURES, ROOT, from_hub, log_of, only, read_json, read_jsonl, run, squad_file
from test_import_and_export import save_stock_model

import data
import finetune
import train
from extras import checkpoints as models
from extras.huggingface import other_tokenizers
from extras.readers import own_task
from tools import export

BERT_TINY = "google/bert_uncased_L-2_H-128_A-2"
# As people type them: decomposed accents, a no-break space, spaces at the ends; and one text that is too long.
TEXTS = [unicodedata.normalize("NFD", "the cat saw the café"), "  the\xa0cat had ", "kittens , the cat saw .\n"]
TEXTS += ["saw the kitten " * 9]
QUESTION = unicodedata.normalize("NFD", "the café saw")
WORDS = [["the", "cat", "saw", "kittens"], ["kittens", "had", TEXTS[0].split()[-1], ","], ["cat", "."] * 2]
LABELS = {"class": ["a", "b", "c"], "score": [1.5, 20, 300], "labels": [["a"], ["a", "b"], ["c"]]}
LABELS["tags"] = [["O", "B-X", "I-X", "O"], ["B-Y", "O", "O", "O"], ["O", "O", "B-X", "O"]]
FLAGS = "--seeds 1 --epochs 1 --lr 1e-3 --precision fp32 --save-best"
AUTO = {"tags": "TokenClassification", "squad": "QuestionAnswering"}


def write_task(kind):
    Path(kind).mkdir()
    if kind == "squad":
        text = squad_file(
            [(f"q{n}", QUESTION, context, "the", context.index("the")) for n, context in enumerate(TEXTS[:3])]
        )
    else:
        inputs = WORDS if kind == "tags" else TEXTS
        text = "\n".join(json.dumps({"text": one, "label": LABELS[kind][n % 3]}) for n, one in enumerate(inputs))
    for split in ("train", "dev"):
        Path(kind, f"{split}.json").write_text(text)
    return "--task squad --data squad" if kind == "squad" else f"--task custom --kind {kind} --data {kind}"


def usual_call(kind, folder):
    """Each example's prediction and its probability, as a user of transformers gets them."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=True)
    auto = getattr(transformers, f"AutoModelFor{AUTO.get(kind, 'SequenceClassification')}")
    network = auto.from_pretrained(folder, trust_remote_code=True)
    names = network.config.id2label
    for one in {"tags": WORDS, "squad": TEXTS[:3]}.get(kind, TEXTS):
        if kind == "squad":
            inputs = tokenizer(QUESTION, one, return_offsets_mapping=True, return_tensors="pt")
            offsets, outputs = inputs.pop("offset_mapping")[0].tolist(), network(**inputs)
            inside = [
                n for n, part in enumerate(inputs.sequence_ids()) if part == 1 and one[slice(*offsets[n])].strip()
            ]
            spans = [
                (outputs.start_logits[0, a] + outputs.end_logits[0, b], a, b) for a in inside for b in inside if a <= b
            ]
            _, first, last = max(spans)
            yield one[offsets[first][0] : offsets[last][1]].lstrip(), None
            continue
        inputs = tokenizer(one, is_split_into_words=kind == "tags", truncation=True, return_tensors="pt")
        logits = network(**inputs).logits[0].detach()
        if kind == "tags":
            best = logits[[inputs.word_ids().index(word) for word in range(len(one))]].softmax(1).max(1)
            yield [names[number] for number in best.indices.tolist()], best.values.tolist()
        elif kind == "labels":
            yield [names[n] for n in range(len(logits)) if logits[n] > 0], logits[logits > 0].sigmoid().tolist()
        elif kind == "class":
            yield names[int(logits.argmax())], float(logits.softmax(0).max())
        else:
            yield pytest.approx(float(logits), abs=1e-2), None


def predictions(out):
    if answers := list(Path(out).rglob("dev.json")):
        return [(answer, None) for answer in read_json(answers[0]).values()]
    lines = read_jsonl(only(f"{out}/*/*/seed1/dev.jsonl"))
    return [(line["prediction"], pytest.approx(line.get("probability"), abs=1e-4)) for line in lines]


def assert_round_trip(kind, source):
    task = write_task(kind)
    run(finetune.main, task, FLAGS, f"--max-length {32 if kind in AUTO else 16} --out {kind}/out --ckpt", source)
    run(export.main, only(f"{kind}/out/*/*/*/best.pt"), f"{kind}/exported")
    theirs = list(usual_call(kind, f"{kind}/exported"))
    assert theirs == predictions(f"{kind}/out"), kind
    run(finetune.main, task, f"--eval-only --precision fp32 --ckpt {kind}/exported --out {kind}/again")
    assert theirs == predictions(f"{kind}/again"), kind


@pytest.mark.parametrize("family", ["Bert", "Roberta", "DistilBert", "Electra", "ModernBert"])
def test_the_usual_call_gives_our_predictions(corpus, family):
    save_stock_model(family, "MaskedLM", corpus)
    if family == "ModernBert":  # its own tokenizer is a byte-level BPE
        Path("stock/tokenizer_config.json").unlink()
        shutil.copy(corpus / "tokenizer.json", "stock")
    for kind in [*LABELS, "squad"] if hasattr(transformers, f"{family}ForQuestionAnswering") else LABELS:
        assert_round_trip(kind, "stock")


def test_each_head_of_a_stored_modern_checkpoint_survives_a_round_trip():
    shutil.copytree(ROOT / "tests/fixtures/format-1/fast", "stored")
    for kind in [*LABELS, "squad"]:
        assert_round_trip(kind, "stored/last.pt")


def test_reading_an_export_runs_none_of_its_code_and_takes_what_transformers_saved(pretrain):
    source = pretrain("run", "--objective mlm --arch modern --steps 2") / "day5.pt"
    run(export.main, source, "exported")
    transformers.AutoModelForMaskedLM.from_pretrained("exported", trust_remote_code=True).save_pretrained("exported")
    Path("exported/modeling_plainbert.py").write_text("raise SystemExit")
    torch.testing.assert_close(models.load("exported").weights, models.read(source).weights)


def test_a_taggers_usual_pipeline_gives_whole_words(checkpoints):
    rng = random.Random(0)
    names = ["".join(rng.choices("qzxjw", k=4)) for _ in range(100)]  # of several pieces each
    Path("people.conll").write_text("".join(f"the\tO\n{name}\tB-PER\nsaw\tO\n\n" for name in names))
    flags = "--task custom --data people.conll --seeds 1 --epochs 5 --lr 1e-2 --save-best --out out"
    run(finetune.main, flags, "--ckpt", checkpoints["mlm"])
    run(export.main, only("out/*/*/*/best.pt"), "exported")
    found = transformers.pipeline("token-classification", "exported", aggregation_strategy="simple")("the zjqwx saw")
    assert [(one["entity_group"], one["word"].strip()) for one in found] == [("PER", "zjqwx")]


def test_a_mask_in_a_unigram_export_stands_for_one_piece_and_changes_no_other():
    Path("text.txt").write_text("\n".join(f"we cleaned the {word}. it was a {word}, too." for word in CREATURES * 9))
    run(data.main, "text.txt --tokenizer train-unigram --vocab-size 300 --out corpus")
    run(train.main, "--objective mlm --data corpus --size L1-H8-A1 --seq-len 16 --batch-size 2 --steps 1 --out run")
    run(export.main, "run/day5.pt exported")
    tokenizer = transformers.AutoTokenizer.from_pretrained("exported")
    before, mask, after = tokenizer(["we cleaned the", "<mask>", "we cleaned the cat."])["input_ids"]
    assert tokenizer("we cleaned the <mask>.")["input_ids"] == [*before[:-1], mask[1], *after[-2:]]


def test_convberts_heads_survive_a_round_trip(pretrain):
    source = pretrain("run", "--arch convbert --steps 1") / "day5.pt"
    for kind in AUTO:
        assert_round_trip(kind, source)


@pytest.mark.parametrize("name", ["FacebookAI/roberta-base", "answerdotai/ModernBERT-base"])
def test_published_byte_level_tokenizers_give_split_words_the_pieces_of_running_text(name):
    tokenizer = other_tokenizers.load(from_hub(name))
    words = ["Don't", "the", "Kittens", ",", "1984", "é"]
    spacing = other_tokenizers.adding_spaces(tokenizer).backend
    found = spacing.encode(words, is_pretokenized=True, add_special_tokens=False).ids
    assert found == tokenizer.encode([" " + " ".join(words)])[0]
    assert spacing.encode("The cat", add_special_tokens=False).offsets[0] == (0, 3)


def test_a_stored_tagger_keeps_its_spacing(checkpoints, monkeypatch, capsys):
    flags = (write_task("tags"), FLAGS, "--out out --ckpt", checkpoints["mlm"])
    with monkeypatch.context() as as_released:
        as_released.setattr(own_task, "needs_spaces", lambda tokenizer: False)
        run(finetune.main, *flags)
    run(export.main, only("out/*/*/*/best.pt"), "exported")
    assert "give it whole sentences" in capsys.readouterr().err
    for name, model in {"a": only("out/*/*/*/best.pt"), "b": "exported"}.items():
        run(finetune.main, f"--task custom --data tags --eval-only --precision fp32 --out {name} --ckpt", model)
        assert [(tags, shares.expected) for tags, shares in predictions(name)] == predictions("out")


def test_an_earlier_releases_export_keeps_its_length_too(checkpoints, capsys):
    task = write_task("class")
    run(finetune.main, task, FLAGS, "--max-length 16 --out out --ckpt", checkpoints["mlm"])
    run(export.main, only("out/*/*/*/best.pt"), "exported")
    config = {key: value for key, value in read_json("exported/config.json").items() if key != "plainbert"}
    Path("exported/config.json").write_text(json.dumps(config))
    assert models.load("exported").head.max_length == 16


@pytest.mark.parametrize(
    "flags", ["--objective mlm+repeated --recipe fast --lr 5e-3", "--arch modernbert", "--objective mlm_sop"]
)
def test_an_exported_encoder_fine_tunes_as_its_checkpoint_does(pretrain, pets, flags):
    source = pretrain("run", f"--steps 2 {flags}") / "day5.pt"
    run(export.main, source, "exported")
    for out, name in {"a": source, "b": "exported"}.items():
        run(finetune.main, f"--task custom --data pets --seeds 1 --epochs 1 --precision fp32 --out {out} --ckpt", name)
    assert only("a/*/*/*/dev.jsonl").read_text() == only("b/*/*/*/dev.jsonl").read_text()
    assert other_tokenizers.load("exported").backend.normalizer is None and "run" not in read_json(
        "exported/config.json"
    )


def assert_init_changes_no_score(source, pets, objective):
    Path("text.txt").write_text("The cat had kittens. " * 100)
    run(data.main, "text.txt --overwrite --tokenizer", source)
    flags = f"--objective {objective} --data corpora/text --seq-len 16 --batch-size 2 --steps 1 --lr 1e-12"
    run(train.main, flags, "--precision fp32 --out run --init", source)
    run(train.main, "--continue-from run/day5.pt --precision fp32 --out more")
    run(export.main, "more/day5.pt exported")
    for out, name in {"a": source, "b": "run/day5.pt", "c": "exported"}.items():
        run(
            finetune.main,
            f"--task custom --data {pets} --seeds 1 --epochs 1 --precision fp32 --out {out} --ckpt {name}",
        )
    for out in "bc":
        assert [(label, share.expected) for label, share in predictions(out)] == predictions("a")
    first, last = log_of("run")
    assert first["step"] == 0 and first["val_loss"] == pytest.approx(last["val_loss"])


@pytest.mark.parametrize(
    ("family", "head", "objective"),
    [("Bert", "", "mlm"), ("Bert", "", "mlm_sop"), ("ModernBert", "MaskedLM", "shuffle_random")],
)
def test_a_pretraining_that_changes_no_weight_changes_no_score(corpus, pets, family, head, objective):
    save_stock_model(family, head, corpus)
    assert_init_changes_no_score("stock", pets, objective)


def test_init_from_googles_bert_tiny_changes_no_score(pets):
    from_hub(BERT_TINY)
    assert_init_changes_no_score(BERT_TINY, pets, "mlm")
