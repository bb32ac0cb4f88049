"""Published tokenizers, with transformers as the oracle."""

import json
from pathlib import Path

import pytest
import transformers
from helpers import from_hub

from extras.huggingface import other_tokenizers
from support.cli import UserError
from support.tokenizer import Tokenizer

WORDS = "[PAD] [UNK] [CLS] [SEP] [MASK] [unused1] the owl Owl cafe caf\u00e9 met hoot ##ling [ ] < > a1 /".split()
TEXT = "The Owl met <a1> Hootling </a1> [unused1] Caf\u00e9"
SCRIPTS = [
    "  It's 12:30 \u2014 \u201cna\u00efve\u201d caf\u00e9s,\n    indented  twice. ",
    "\u0421\u043e\u0432\u0430 \u0441\u043f\u0438\u0442. \u0397 \u03b3\u03ac\u03c4\u03b1.",
    "\u732b\u5934\u9e70\u7761\u4e86\u3002\u30d5\u30af\u30ed\u30a6\uff11\uff12 \uace0\uc591\uc774",
    "\u0909\u0932\u094d\u0932\u0942 \u0628\u0648\u0645\u0629 \u0e19\u0e01 \U0001f989",
]


def folder_with(**files):
    Path("model").mkdir()
    Path("model/vocab.txt").write_text("\n".join(WORDS), encoding="utf-8")
    for name, content in {"config": {"model_type": "bert"}, **files}.items():
        Path("model", f"{name}.json").write_text(json.dumps(content))
    return "model"


def assert_ids_are_theirs(folder, texts=(TEXT,)):
    expected = transformers.AutoTokenizer.from_pretrained(folder)(list(texts), add_special_tokens=False)["input_ids"]
    ours = other_tokenizers.load(folder)
    assert ours.encode(texts) == Tokenizer(ours.definition()).encode(texts) == expected
    return ours


@pytest.mark.parametrize(
    "files",
    [
        {"added_tokens": {"<a1>": 21, "hootling": 20}},
        {"added_tokens": {"<a1>": 20}, "special_tokens_map": {"additional_special_tokens": ["<a1>", "[unused1]"]}},
        {"tokenizer_config": {"added_tokens_decoder": {"20": {"content": "Hootling", "normalized": False}}}},
        {"tokenizer_config": {"do_lower_case": False}},
        {"tokenizer_config": {"do_lower_case": True, "strip_accents": False}},
    ],
)
def test_side_files_count(files):
    assert_ids_are_theirs(folder_with(**files))


def test_markers_stay_whole_and_control_tokens_stay_text():
    theirs = transformers.AutoTokenizer.from_pretrained(folder_with())
    theirs.add_special_tokens({"additional_special_tokens": ["<a1>", "</a1>"]})
    theirs.save_pretrained("saved")
    ours = assert_ids_are_theirs("saved")
    assert {20, 21} <= set(ours.encode([TEXT])[0])
    assert not {ours.mask_id, ours.sep_id, ours.pad_id} & set(ours.encode(["[MASK] [SEP] [PAD]"])[0])


def test_a_cased_vocabulary_that_is_lower_cased_gets_a_note(capsys):
    assert_ids_are_theirs(folder_with())
    assert "'Owl'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"tokenizer_config": {"tokenizer_class": "BertJapaneseTokenizer", "word_tokenizer_type": "mecab"}}, "mecab"),
        ({"config": {"tokenizer_class": "HerbertTokenizer"}}, "HerbertTokenizer"),
        ({"added_tokens": {"hootling": 99}}, "hootling has id 99"),
    ],
)
def test_what_cannot_be_reproduced_is_refused_by_name(files, message):
    with pytest.raises(UserError, match=message):
        other_tokenizers.load(folder_with(**files))


@pytest.mark.parametrize("repo", ["answerdotai/ModernBERT-base", "FacebookAI/xlm-roberta-base"])
def test_published_tokenizers_in_several_scripts(repo):
    assert_ids_are_theirs(from_hub(repo), SCRIPTS)
