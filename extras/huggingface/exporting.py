"""A checkpoint as the folder of a Hugging Face model, without transformers."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from tokenizers import processors
from torch import Tensor

from extras import checkpoints
from extras.encoders.modernbert import ModernBertConfig
from extras.huggingface import families, other_tokenizers, stock
from extras.huggingface.families import HEAD_CLASSES, Family
from model import Config, Network
from support import checkpoint, files, fingerprint, identity
from support.checkpoint import Checkpoint
from support.cli import UserError, listed, note
from support.files import Record
from support.tokenizer import Tokenizer

# The settings of a checkpoint's command that later commands read.
RECORDED = ("seed", "text_column", "label_column")
POOLING_FAMILIES = (families.MODERN, families.MODERNBERT)  # whose classifier can pool by the mean
TOKENIZER_CLASS = "PreTrainedTokenizerFast"  # which takes tokenizer.json as it is
MODELLING_FILE = Path(__file__).with_name("modeling_plainbert.py")
# What a new export replaces. Another model's files would be read as part of this one.
MODEL_FILES = ["config.json", "model.onnx", "model.onnx.data", "model.safetensors", MODELLING_FILE.name]
MODEL_FILES += ["added_tokens.json", "special_tokens_map.json", "vocab.txt", "vocab.json", "merges.txt", "modules.json"]
MODEL_FILES += ["pytorch_model*.bin", "model-*-of-*.safetensors", "*.safetensors.index.json", "*.bin.index.json"]
MODEL_FILES += ["generation_config.json"]


def head_of(ckpt: Checkpoint) -> str | None:
    """Its head, if that can be exported."""
    head = "mlm" if checkpoints.has_mlm_head(ckpt) else ckpt.head.kind
    return head if head in HEAD_CLASSES else None


def pooling_of(ckpt: Checkpoint) -> str:
    return ckpt.head.pooling or ckpt.defaults.pooling


def family_of(ckpt: Checkpoint) -> Family | None:
    """RoBERTa counts positions from its padding id. With another tokenizer the model is a BERT, counting from 0."""
    family = families.BY_ARCH.get(ckpt.arch)
    if family is families.BERT and ckpt.config.first_position == Tokenizer(ckpt.tokenizer).pad_id + 1:
        return families.ROBERTA
    return families.DISTILBERT if family is families.BERT and not ckpt.config.segments else family


def trained_network(ckpt: Checkpoint, head: str | None) -> Network:
    """The checkpoint's network. It is refused if the code that is here builds another than the one that was trained."""
    outputs = len(ckpt.weights.get("output.bias", [0]))
    network = checkpoints.with_head(checkpoints.encoder_of(ckpt), head, outputs, pooling_of(ckpt))
    checkpoint.load_weights(network, ckpt.weights)
    then, now = (ckpt.network_edits(code) for code in (ckpt.code, identity.todays_edits()))
    is_only_the_head = False
    if ckpt.outputs:
        found = ckpt.outputs_of(network)
        is_same = fingerprint.agree(ckpt.outputs, found)
        is_only_the_head = fingerprint.agree(ckpt.outputs, {"encoder": found["encoder"]})
    elif then or not (family := family_of(ckpt)):
        is_same = then == now
    else:
        is_same = stock.is_unchanged(family, ckpt.config, head, pooling_of(ckpt))
    if not is_same:
        edited = listed(identity.changed(then, now)) or "the network in model.py or extras/encoders/"
        advice = f"make {edited} as it was for the training{', or add --encoder-only' if is_only_the_head else ''}"
        raise UserError(f"this model was trained as another network than the one that is here: {advice}")
    return network.eval()


def why_not(ckpt: Checkpoint, head: str | None, pooling: str) -> str | None:
    """What keeps this encoder, under such a head, from loading in transformers."""
    config = ckpt.config
    family = family_of(ckpt)
    if family is None:
        return f"transformers has no class with the layers of --arch {ckpt.arch}"
    has_odd_heads = family is families.MODERNBERT and config.hidden // config.heads % 2
    has_uneven_halves = family is families.CONVBERT and config.hidden % (2 * max(1, config.heads // 2))
    if has_odd_heads or has_uneven_halves:
        return f"transformers' {family.title} cannot split a width of {config.hidden} into {config.heads} heads"
    if not stock.is_unchanged(family, config, None, pooling):
        return f"you have edited the encoder, and the class {family.title}Model would give other outputs"
    if head and head not in family.heads:
        return f"transformers' {family.title} has another classifier than ours (--encoder-only leaves that out)"
    if head == "sequence" and pooling == "mean" and family not in POOLING_FAMILIES:
        return "only modern's and modernbert's classifier pools by the mean (see --encoder-only, and --pooling cls)"
    if not stock.is_unchanged(family, config, head, pooling):
        return f"you have edited the head, and {family.title}'s would give other outputs (--encoder-only leaves it out)"
    return None


def write_model(ckpt: Checkpoint, config: Config, head: str | None, folder: Path) -> str:
    """The files from which transformers builds the model, if `why_not` has no objection. Returns its class's name."""
    family = family_of(ckpt)
    assert family
    weights = dict(ckpt.weights)
    if family is not families.ROBERTA:
        if "encoder.positions.weight" in weights:
            weights["encoder.positions.weight"] = weights["encoder.positions.weight"][config.first_position :]
        config = dataclasses.replace(config, positions=config.max_length, first_position=0)
    if family is families.CONVBERT:
        note("transformers' ConvBERT convolves over padding, so it gives our outputs only on sequences that have none")

    with files.replacing(folder / "model.safetensors") as file:
        file.write(families.safetensors().save(their_weights(weights, family, head), metadata={"format": "pt"}))
    theirs = their_class(ckpt, family, head) | their_config(config, family, Tokenizer(ckpt.tokenizer))
    files.write_json(folder / "config.json", theirs | {"plainbert": our_record(ckpt, head)})
    if family is families.MODERN:
        files.write_text(folder / MODELLING_FILE.name, MODELLING_FILE.read_text())
    return theirs["architectures"][0]


def their_class(ckpt: Checkpoint, family: Family, head: str | None) -> Record:
    """The part of config.json that names the class and describes its head."""
    model_class = family.title + (HEAD_CLASSES[head] if head else "Model")
    theirs: Record = {"model_type": family.title.lower(), "architectures": [model_class]}
    if family is families.MODERN:
        endings = {"Config": "Config", "Model": "Model"} | {f"Model{name}": name for name in HEAD_CLASSES.values()}
        theirs["auto_map"] = {f"Auto{auto}": f"{MODELLING_FILE.stem}.PlainBert{own}" for auto, own in endings.items()}
        theirs["tokenizer_class"] = TOKENIZER_CLASS  # or the pipelines of transformers 4 load no tokenizer
    if family in POOLING_FAMILIES:
        theirs["classifier_pooling"] = pooling_of(ckpt)
    if head in ("sequence", "token"):
        labels = ckpt.head.labels or []
        theirs |= {"id2label": dict(enumerate(labels)), "label2id": {name: i for i, name in enumerate(labels)}}
        if ckpt.head.multi_label:
            theirs["problem_type"] = "multi_label_classification"
        elif len(labels) == 1 and ckpt.head.task:
            theirs["problem_type"] = "regression"  # or a pipeline would squash the score
    return theirs


def our_record(ckpt: Checkpoint, head: str | None) -> Record:
    """What transformers has no key for, so that the folder gets the checkpoint's defaults. It names no folder."""
    settings = {key: ckpt.settings[key] for key in RECORDED if key in ckpt.settings}
    lengths = {"max_length": ckpt.head.max_length if head else None, "max_answer": ckpt.head.max_answer}
    return (
        {"pooling": ckpt.head.pooling}
        | lengths
        | {"rehearsal": ckpt.rehearsal, "settings": settings, "defaults": ckpt.defaults._asdict()}
    )


def their_weights(weights: dict[str, Tensor], family: Family, head: str | None) -> dict[str, Tensor]:
    modules = {"encoder", *family.heads[head]} if head else {"encoder"}
    if missing := modules - {name.partition(".")[0] for name in weights}:
        raise UserError(f"the checkpoint lacks the weights of {min(missing)}")
    stored = {}
    for ours, weight in weights.items():
        module = ours.partition(".")[0]
        if module not in modules and module not in family.pretrained_head:
            continue
        if ours.endswith("span_mix.weight"):  # ConvBERT's are the weights of 1-D convolutions
            weight = weight.squeeze(2)
        elif ".span_key." in ours:
            weight = weight.unsqueeze(-1)
        names = family.names(ours, head if module in modules else "sequence")
        for name, part in zip(names, weight.chunk(len(names)), strict=True):
            stored[name if head else name.removeprefix(f"{family.prefix}.")] = part.clone()
    if "lm_head.bias" in stored:  # without its second name, transformers 4.48 loads RoBERTa's as zeros
        stored["lm_head.decoder.bias"] = stored["lm_head.bias"].clone()
    return stored


def their_config(config: Config, family: Family, tokenizer: Tokenizer) -> Record:
    theirs = {key: getattr(config, ours) for ours, key in family.settings.items()}
    theirs |= {key: value for key, value in family.fixed.items() if value is not None}
    theirs |= dict.fromkeys(family.dropouts, config.dropout)
    theirs |= {"pad_token_id": tokenizer.pad_id, "bos_token_id": tokenizer.cls_id, "eos_token_id": tokenizer.sep_id}
    if family in (families.ELECTRA, families.CONVBERT):
        theirs["embedding_size"] = getattr(config, "embedding", 0) or config.hidden
    if isinstance(config, ModernBertConfig):  # in the keys of transformers 4, which version 5 reads too
        layers = range(config.layers)
        theirs |= {
            "cls_token_id": tokenizer.cls_id,
            "sep_token_id": tokenizer.sep_id,
            "local_attention": 2 * config.reach,
            "global_rope_theta": config.global_base,
            "local_rope_theta": config.local_base,
            "global_attn_every_n_layers": next((n for n in layers[1:] if n not in config.local_layers), config.layers),
            "layer_types": ["sliding_attention" if n in config.local_layers else "full_attention" for n in layers],
        }
    return theirs


def tidying(tokenizer: Tokenizer, head: str | None) -> Record:
    """The tokenizer's definition, with what our readers do to a text first. SQuAD's contexts are read as they are."""
    definition = json.loads(tokenizer.definition())
    steps: list[Any] = [*other_tokenizers.COMPOSING]
    if head == "token" and other_tokenizers.needs_spaces(tokenizer):
        note("this tagger was trained on running text: give it whole sentences, and not is_split_into_words=True")
    elif head in ("sequence", "token") and tokenizer.encode(["a"]) != tokenizer.encode([" a "]):
        steps.append(other_tokenizers.STRIPPING)
        for token in definition["added_tokens"]:  # or the text to each side of a marker would be stripped too
            token["normalized"] |= not token["special"]
    set_leading_space(definition, after_masks=head not in ("mlm", None))
    if definition["normalizer"]:
        steps.append(definition["normalizer"])
    return definition if head == "span" else definition | {"normalizer": {"type": "Sequence", "normalizers": steps}}


def set_leading_space(definition: Record, after_masks: bool) -> None:
    """SentencePiece puts a space before a text, and transformers takes what follows a mask for another text.

    Pretraining never saw that space. The setting that leaves it out would also drop the space of a stripped text, and
    the one after a marker such as [E1], so it is only for models that meet masks, and for tokenizers with no markers.
    """
    splitter = definition["pre_tokenizer"] or {}
    first = (splitter.get("pretokenizers") or [splitter])[0]
    has_markers = any(not token["special"] for token in definition["added_tokens"])
    if first.get("prepend_scheme") in ("always", "first") and not has_markers:
        first["prepend_scheme"] = "always" if after_masks else "first"


def input_names(segments: int) -> list[str]:
    return ["input_ids", "attention_mask", *(["token_type_ids"] if segments > 1 else [])]


def write_tokenizer(ckpt: Checkpoint, head: str | None, segments: int, folder: Path) -> None:
    tokenizer = Tokenizer(ckpt.tokenizer)
    max_length = (ckpt.head.max_length if head else None) or ckpt.defaults.length
    if segments > 1:  # the definition must give the segment ids that `join` implies, where RoBERTa's gives only 0
        cls, sep = tokenizer.specials["cls"], tokenizer.specials["sep"]
        tokenizer.backend.post_processor = processors.TemplateProcessing(
            single=[cls, "$A", sep],
            pair=[cls, "$A", *[sep] * len(tokenizer.pair_separator), "$B:1", f"{sep}:1"],
            special_tokens=[(cls, tokenizer.cls_id), (sep, tokenizer.sep_id)],
        )
    truncation = {"direction": "Right", "max_length": max_length, "strategy": "LongestFirst", "stride": 0}
    definition = tidying(tokenizer, head) | {"truncation": truncation}
    files.write_text(folder / "tokenizer.json", json.dumps(definition, ensure_ascii=False))
    settings = {
        "tokenizer_class": TOKENIZER_CLASS,
        "model_max_length": max_length,
        "model_input_names": input_names(segments),
        **{f"{role}_token": name for role, name in tokenizer.specials.items()},
    }
    if getattr(tokenizer.backend.pre_tokenizer, "add_prefix_space", False):
        settings["add_prefix_space"] = True  # or transformers would switch it off
    files.write_json(folder / "tokenizer_config.json", settings)
