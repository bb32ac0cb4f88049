"""--tokenizer: any published one, read so that it gives the ids that transformers gives; and two more to train."""

import json
import re
import string
from collections.abc import Iterable
from itertools import chain
from pathlib import Path

import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers, processors, trainers

from support import files, hub
from support import tokenizer as papers
from support.cli import UserError, first_line, note
from support.files import Record
from support.tokenizer import (
    HUB_ADVICE,
    ROBERTA,
    ROLES,
    SPACE,
    VOCAB_SIZE,
    Tokenizer,
    byte_level,
    finish_roberta,
    with_short_words,
)

VOCABULARIES = [["tokenizer.json"], ["vocab.txt"], ["vocab.json", "merges.txt"]]  # of which the first found counts
SIDE_FILES = ["tokenizer_config.json", "added_tokens.json", "special_tokens_map.json"]
FILES = [name for names in [*VOCABULARIES, SIDE_FILES] for name in names]
# Classes of transformers that read a bare vocabulary as BERT's or RoBERTa's does. A tokenizer.json speaks for itself.
PLAIN_CLASS = re.compile(r"(Bert|DistilBert|Electra|ConvBert|MobileBert|MPNet|Roberta|Longformer|Bart)Tokenizer(Fast)?")
BERT_SETTINGS = {  # its normaliser's, and their names in tokenizer_config.json
    "lowercase": "do_lower_case",
    "strip_accents": "strip_accents",
    "handle_chinese_chars": "tokenize_chinese_chars",
}
# What an export puts before a tokenizer's own normaliser, since our readers tidy a text before the tokenizer sees it.
COMPOSING = [{"type": "NFC"}, {"type": "Replace", "pattern": {"String": "\xa0"}, "content": " "}]
STRIPPING = {"type": "Replace", "pattern": {"Regex": r"\A\s+(?=\S)|(?<=\S)\s+\z"}, "content": ""}


def load(name: str | Path) -> Tokenizer:
    """From a tokenizer.json, a vocab.txt, a checkpoint, a corpus or model folder, or a model on the Hub."""
    if papers.is_the_papers(name):
        return papers.load(name)
    path = Path(name)
    if hub.is_hub_id(str(name)):
        path = hub.fetch_model(str(name), FILES, HUB_ADVICE)
    if path.is_dir():
        path /= check(path)[0]
    if not path.exists():
        raise UserError(f"no tokenizer at {name}: give a file, a folder, a Hub id such as {ROBERTA}, or train")
    if path.suffix == ".pt":
        from support import checkpoint  # only here, as importing torch takes seconds

        return Tokenizer(checkpoint.read(path).tokenizer)
    settings = settings_of(path.parent)
    try:
        if path.suffix == ".txt":
            tokenizer = word_piece(path, settings)
        elif path.name == "vocab.json":
            tokenizer = finish_roberta(byte_level(models.BPE.from_file(str(path), str(path.with_name("merges.txt")))))
        else:
            tokenizer = Tokenizer(path.read_text(encoding="utf-8-sig"))
        if path.with_name("tokens.bin").exists():  # a corpus's stays as that was prepared
            return tokenizer
        return with_settings(tokenizer, settings, read_if_there(path.with_name("added_tokens.json")))
    except Exception as error:  # the library raises nothing narrower
        raise UserError(f"{path}: {first_line(error)}") from None


def check(folder: Path) -> list[str]:
    """The files that define the folder's tokenizer, if it is one that we can follow."""
    settings_of(folder)
    for names in VOCABULARIES:
        if all((folder / name).exists() for name in names):
            return names + [name for name in ("tokenizer_config.json", "added_tokens.json") if (folder / name).exists()]
    advice = "For a SentencePiece model, transformers' save_pretrained writes a tokenizer.json"
    raise UserError(f"{folder} holds no tokenizer.json, vocab.txt or vocab.json with merges.txt. {advice}")


def read_if_there(path: Path) -> Record:
    return files.read_json(path) if path.exists() else {}


def settings_of(folder: Path) -> Record:
    settings = read_if_there(folder / "special_tokens_map.json") | read_if_there(folder / "tokenizer_config.json")
    if splitter := settings.get("word_tokenizer_type"):
        raise UserError(f"the tokenizer in {folder} splits words with {splitter}, so its ids cannot be reproduced here")
    if not (folder / "tokenizer.json").exists():
        name = settings.get("tokenizer_class") or read_if_there(folder / "config.json").get("tokenizer_class")
        if name and not PLAIN_CLASS.fullmatch(name):
            raise UserError(f"the tokenizer in {folder} is a {name}, whose ids cannot be reproduced from its files")
    return settings


def word_piece(vocab: Path, settings: Record) -> Tokenizer:
    tokenizer = finish_bert(word_level(models.WordPiece.from_file(str(vocab), unk_token="[UNK]")))
    tokens = tokenizer.backend.get_vocab()
    cased = [token for token in tokens if token != token.lower() and not token.startswith(("[", "<"))]
    if cased and "do_lower_case" not in settings:
        advice = 'To keep case, put {"do_lower_case": false} in a tokenizer_config.json beside it'
        note(f"{vocab} has capitals, as in {min(cased)!r}, but text is lower-cased, as transformers would do. {advice}")
    return tokenizer


def with_settings(tokenizer: Tokenizer, settings: Record, added: dict[str, int]) -> Tokenizer:
    """With what the side files add. Markers such as [E1] stay whole in a text; only the control tokens do not."""
    backend = tokenizer.backend
    if isinstance(backend.normalizer, normalizers.BertNormalizer):
        for ours, theirs in BERT_SETTINGS.items():
            if theirs in settings:
                setattr(backend.normalizer, ours, settings[theirs])
    if isinstance(backend.pre_tokenizer, pre_tokenizers.ByteLevel) and "add_prefix_space" in settings:
        backend.pre_tokenizer.add_prefix_space = settings["add_prefix_space"]

    by_id = settings.get("added_tokens_decoder", {})
    added = added | {token["content"]: int(id) for id, token in by_id.items()}
    listed = [*(settings.get("additional_special_tokens") or []), *(settings.get("extra_special_tokens") or [])]
    markers = [marker if isinstance(marker, str) else marker["content"] for marker in listed]
    markers = [marker for marker in markers if marker in added or backend.token_to_id(marker) is not None]
    flags = {token["content"]: token for token in by_id.values()}
    present = {token.content for token in backend.get_added_tokens_decoder().values()}
    for content in dict.fromkeys([*sorted(added, key=added.__getitem__), *markers]):
        if content not in present:
            token = flags.get(content, {"content": content, "special": content in markers})
            backend.add_tokens([AddedToken(**token)])
        if backend.token_to_id(content) != added.get(content, backend.token_to_id(content)):
            raise UserError(f"the added token {content} has id {added[content]}, which does not follow the vocabulary")

    definition = json.loads(tokenizer.definition())
    for token in definition["added_tokens"]:
        token["special"] = token["content"] in tokenizer.specials.values()
    steps = (definition["normalizer"] or {}).get("normalizers", [])
    if steps[:2] == COMPOSING:  # an export of ours, which gets its tokenizer back as it was
        definition["normalizer"] = next((step for step in steps[2:] if step != STRIPPING), None)
    return Tokenizer(json.dumps(definition))


def needs_spaces(tokenizer: Tokenizer) -> bool:
    """Whether a word by itself gets other pieces than after a space, as with a byte-level BPE."""
    alone, spaced = tokenizer.encode(["a", " a"])
    return alone != spaced


def adding_spaces(tokenizer: Tokenizer) -> Tokenizer:
    """The same, but that it puts a space before a text that has none. Words may then be given to it one by one."""
    definition = json.loads(tokenizer.definition())
    space = {"type": "Metaspace", "replacement": " ", "prepend_scheme": "always", "split": False}
    definition["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": [space, definition["pre_tokenizer"]]}
    if "add_prefix_space" in (definition["post_processor"] or {}):  # or it would count that space in the offsets
        definition["post_processor"]["add_prefix_space"] = True
    return Tokenizer(json.dumps(definition))


# Training.


def train_unigram(texts: Iterable[str], vocab_size: int) -> Tokenizer:
    """A unigram model of SentencePiece's kind. Characters that it lacks are spelt in bytes, so none is lost."""
    backend = tokenizers.Tokenizer(models.Unigram())
    signs = pre_tokenizers.Split(tokenizers.Regex(rf"{SPACE}?[^\p{{L}}\p{{M}}\p{{N}}{SPACE}]+"), "isolated")
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Metaspace(), signs])
    reserved = [names[0] for names in ROLES.values()] + [f"<0x{byte:02X}>" for byte in range(256)]
    trainer = trainers.UnigramTrainer(vocab_size=vocab_size - len(reserved), show_progress=False)
    try:
        backend.train_from_iterator(map(with_short_words, texts), trainer)
    except Exception as error:  # the library raises nothing narrower
        raise UserError(f"no unigram tokenizer fits this text ({first_line(error)}): raise --vocab-size") from None
    # The reserved names mix signs and letters, so the split above keeps any text from spelling one.
    learnt = sorted(map(tuple, json.loads(backend.to_str())["model"]["vocab"]))
    backend.model = models.Unigram([(name, 0.0) for name in reserved] + learnt, reserved.index("<unk>"), True)
    backend.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Metaspace()])
    return finish_roberta(backend)


def train_uncased(texts: Iterable[str], vocab_size: int | None, all_texts: Iterable[str]) -> Tokenizer:
    """WordPiece on lower case, as BERT's: a word has the same ids wherever it stands.

    It learns its words from `texts`, and has a piece for each character of `all_texts` and of printable ASCII.
    """
    backend = word_level(models.WordPiece(unk_token="[UNK]"))
    backend.normalizer.strip_accents = False
    long_words = pre_tokenizers.Split(tokenizers.Regex(".{100}"), "isolated")  # WordPiece makes a longer one [UNK]
    backend.pre_tokenizer = pre_tokenizers.Sequence([backend.pre_tokenizer, long_words])
    characters = set(string.printable)
    for text in all_texts:
        characters.update(text)
    alphabet = [
        f"{character} a{character}" for character in sorted(characters)
    ]  # to start a word, and to go on with one

    def train(texts: Iterable[str], size: int) -> int:
        specials = [names[1] for names in ROLES.values()]
        trainer = trainers.WordPieceTrainer(vocab_size=size, special_tokens=specials, show_progress=False)
        backend.train_from_iterator(texts, trainer)
        return backend.get_vocab_size()

    least = train(alphabet, size=0)
    if vocab_size and vocab_size < least:
        raise UserError(f"the characters of this text alone need {least:,} tokens: raise --vocab-size, or leave it out")
    train(chain(texts, alphabet), vocab_size or max(VOCAB_SIZE, 2 * least))
    return finish_bert(backend)


def word_level(model: models.WordPiece) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(model)
    backend.normalizer = normalizers.BertNormalizer()
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece()
    return backend


def finish_bert(backend: tokenizers.Tokenizer) -> Tokenizer:
    tokenizer = Tokenizer(backend.to_str())
    ends = ("[SEP]", tokenizer.sep_id), ("[CLS]", tokenizer.cls_id)
    tokenizer.backend.post_processor = processors.BertProcessing(*ends)
    return tokenizer
