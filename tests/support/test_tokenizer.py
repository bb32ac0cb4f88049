import copy
import pickle
import string
from pathlib import Path

import numpy as np
import pytest
import tokenizers as backend
from helpers import JOINED, pieces, refused, run
from hypothesis import given
from hypothesis import strategies as st

import data
from extras.huggingface import other_tokenizers
from support import sentences
from support import tokenizer as tokenizers


def test_special_tokens_in_text_stay_text(prepare):
    written = "a <mask> b </s> c<pad>"
    corpus = prepare(a_txt=written)
    assert corpus.tokens.min() > 4 and pieces(corpus) == [written]
    for clone in (copy.deepcopy(corpus.tokenizer), pickle.loads(pickle.dumps(corpus.tokenizer))):
        assert clone.encode([written]) == [corpus.tokens.tolist()]


def test_an_uncased_word_has_the_same_ids_wherever_it_stands_and_keeps_its_accents():
    tokenizer = other_tokenizers.train_uncased(["The caf\u00e9 [mask] and the cafe."] * 9, 300, [])
    first, later, bare, special = tokenizer.encode(["Caf\u00e9", "the caf\u00e9", "cafe", "[MASK]"])
    assert first == later[1:] != bare and min(special) > 4
    assert tokenizer.backend.encode("the", "cafe").ids == tokenizer.join(later[:1], bare)[0]


HANGUL = " ".join(chr(0xAC00 + n) + chr(0xAC00 + 3000 + n) for n in range(2500))
SCRIPTS = [HANGUL, "".join(map(chr, range(0x4E00, 0x5E00))), "\u0e19\u0e49\u0e33" * 90, "acgt" * 200, "\U0001f989!"]


@pytest.mark.parametrize("name", ["train", "train-unigram", "train-uncased"])
def test_a_trained_tokenizer_keeps_its_text_beyond_its_sample_and_all_of_ascii(name, monkeypatch):
    monkeypatch.setattr(data, "TOKENIZER_SAMPLE", 5000)
    Path("a.txt").write_text("\n".join([JOINED] * 200 + SCRIPTS + [JOINED] * 200))
    run(data.main, "a.txt --split-on line --tokenizer", name)
    corpus = data.Corpus("corpora/a")
    assert ["".join(text.split()) for text in pieces(corpus)[200:-200]] == ["".join(text.split()) for text in SCRIPTS]
    (ids,) = corpus.tokenizer.encode([" ".join(f"{one} x{one}" for one in string.printable)])
    assert corpus.tokenizer.unk_id not in ids and not corpus.meta["unknown_tokens"]


def test_a_vocabulary_too_small_for_the_alphabet_is_refused():
    Path("a.txt").write_text(HANGUL)
    assert "raise --vocab-size" in refused(data.main, "a.txt --tokenizer train-uncased --vocab-size 1000")


def test_special_pieces_of_a_unigram_model_stay_text():
    names = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    model = backend.models.Unigram([(name, 0.0) for name in names] + [(c, -9.0) for c in "<>/smak"], 3, False)
    assert min(tokenizers.Tokenizer(backend.Tokenizer(model).to_str()).encode(["a<mask></s>"])[0]) > 4


def test_saved_truncation_and_padding_are_switched_off(corpus):
    saved = backend.Tokenizer.from_file(str(corpus / "tokenizer.json"))
    saved.enable_truncation(3)
    saved.enable_padding(length=50)
    saved.save("tokenizer.json")
    assert other_tokenizers.load("tokenizer.json").encode([JOINED]) == other_tokenizers.load(corpus).encode([JOINED])


@pytest.fixture(scope="module")
def cached_tokenizers(tmp_path_factory):
    vocab = tmp_path_factory.mktemp("vocab") / "vocab.txt"
    vocab.write_text("\n".join("[PAD] [UNK] [CLS] [SEP] [MASK] a ##a s ##s ' . 1 ##1 e".split()))
    return tokenizers.train(["a's as. 's aa 11 1a \u00e9 a.a ... ' s"] * 9, 300), other_tokenizers.word_piece(vocab, {})


@given(st.lists(st.text(st.sampled_from("as'.1 \u00e9\u0301\u4e2d\x00\u200b<>") | st.characters(codec="utf-8"))))
def test_remembering_words_changes_no_id(cached_tokenizers, texts):
    texts = [" " * (len(text) % 2) + " ".join(text.split()) for text in texts if text.strip()] + ["a <mask> [SEP]"]
    for tokenizer in cached_tokenizers:
        cache = sentences.WordCache(tokenizer)
        for _ in range(2):
            assert [np.frombuffer(ids, np.uint32).tolist() for ids in cache.encode(texts, True)] == tokenizer.encode(
                texts
            )
        assert cache.known


def test_a_tokenizer_whose_tokens_may_cross_spaces_is_not_cached():
    tokenizer = tokenizers.train(["New York"], 300)
    tokenizer.backend.add_tokens(["New York"])
    assert sentences.WordCache(tokenizer).encode(["New York"], True) == [np.uint32(tokenizer.size).tobytes()]
