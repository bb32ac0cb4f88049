"""A checkpoint as the folder of a Hugging Face model, without transformers."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from tokenizers import processors
from torch import Tensor

from extras import checkpoints
from extras.encoders.modernbert import ModernBertConfig
from extras.huggingface import families, onnx_export, other_tokenizers
from extras.huggingface.families import HEAD_CLASSES, Family
from extras.huggingface.staging import staging
from model import Config
from support import files, identity
from support.checkpoint import Checkpoint
from support.cli import UserError, listed, note
from support.files import Record
from support.tokenizer import Tokenizer

# The settings of a checkpoint's command that later commands read.
RECORDED = ("seed", "text_column", "label_column")
POOLING_FAMILIES = (families.MODERN, families.MODERNBERT)  # whose classifier can pool by the mean
TOKENIZER_CLASS = "PreTrainedTokenizerFast"  # which takes tokenizer.json as it is
MODELLING_FILE = Path(__file__).with_name("modeling_plainbert.py")
# Another model's files, which would be read as part of this one.
LEFTOVERS = ["added_tokens.json", "special_tokens_map.json", "vocab.txt", "vocab.json", "merges.txt", "modules.json"]
LEFTOVERS += ["pytorch_model*.bin", "model-*-of-*.safetensors", "*.safetensors.index.json", "*.bin.index.json"]
LEFTOVERS += ["generation_config.json", "model.onnx", "model.onnx.data", MODELLING_FILE.name]


def why_not(ckpt: Checkpoint, head: str | None, pooling: str | None) -> str | None:
    """What keeps this encoder, under such a head, from being exported."""
    config = ckpt.config
    if edited := identity.network_edits(ckpt.code | identity.todays_edits()):
        return f"an edit to {listed(sorted(edited))} may make it another network than the one that transformers builds"
    family = families.BY_ARCH.get(ckpt.arch)
    if family is None:
        return f"transformers has no class with the layers of --arch {ckpt.arch}"
    has_odd_heads = family is families.MODERNBERT and config.hidden // config.heads % 2
    has_uneven_halves = family is families.CONVBERT and config.hidden % (2 * max(1, config.heads // 2))
    if has_odd_heads or has_uneven_halves:
        return f"transformers' {family.title} cannot split a width of {config.hidden} into {config.heads} heads"
    if head and head not in family.heads:
        return f"transformers' {family.title} has another classifier than ours: export with --encoder-only"
    if head == "sequence" and pooling == "mean" and family not in POOLING_FAMILIES:
        return "only modern's and modernbert's classifier pools by the mean: add --encoder-only, or use --pooling cls"
    return None


def write(ckpt: Checkpoint, folder: Path, with_head: bool = True, with_onnx: bool = False) -> str:
    """Fill `folder`, and return the name of the model's class."""
    head = "mlm" if checkpoints.has_mlm_head(ckpt) else ckpt.head.kind
    if not with_head or head not in HEAD_CLASSES:
        head = None
    if reason := why_not(ckpt, head, ckpt.head.pooling):
        raise UserError(f"this model cannot be exported, as {reason}")
    config = checkpoints.encoder_of(ckpt).config  # building it checks the weights
    tokenizer = Tokenizer(ckpt.tokenizer)
    weights = dict(ckpt.weights)

    # RoBERTa counts positions from its padding id. With another tokenizer the model is a BERT, counting from 0.
    family = families.BY_ARCH[ckpt.arch]
    if family is families.BERT and config.first_position == tokenizer.pad_id + 1:
        family = families.ROBERTA
    elif family is families.BERT and not config.segments:
        family = families.DISTILBERT
    if family is not families.ROBERTA:
        if "encoder.positions.weight" in weights:
            weights["encoder.positions.weight"] = weights["encoder.positions.weight"][config.first_position :]
        config = dataclasses.replace(config, positions=config.max_length, first_position=0)
    if family is families.CONVBERT:
        note("transformers' ConvBERT convolves over padding, so it gives our outputs only on sequences that have none")

    stored = their_weights(weights, family, head)
    trained_length = ckpt.head.max_length if head else None
    theirs = their_class(ckpt, family, head) | their_config(config, family, tokenizer)
    with staging(folder, LEFTOVERS) as draft:
        with files.replacing(draft / "model.safetensors") as file:
            file.write(families.safetensors().save(stored, metadata={"format": "pt"}))
        write_tokenizer(tokenizer, head, config.segments, trained_length or ckpt.defaults.length, draft)
        files.write_json(draft / "config.json", theirs | {"plainbert": our_record(ckpt, trained_length)})
        if family is families.MODERN:
            files.write_text(draft / MODELLING_FILE.name, MODELLING_FILE.read_text())
        if with_onnx:
            onnx_export.write(ckpt, head, input_names(config.segments), draft / "model.onnx")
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
        theirs["classifier_pooling"] = ckpt.head.pooling or ckpt.defaults.pooling
    if head in ("sequence", "token"):
        labels = ckpt.head.labels or []
        theirs |= {"id2label": dict(enumerate(labels)), "label2id": {name: i for i, name in enumerate(labels)}}
        if ckpt.head.multi_label:
            theirs["problem_type"] = "multi_label_classification"
        elif len(labels) == 1 and ckpt.head.task:
            theirs["problem_type"] = "regression"  # or a pipeline would squash the score
    return theirs


def our_record(ckpt: Checkpoint, max_length: int | None) -> Record:
    """What transformers has no key for, so that the folder gets the checkpoint's defaults. It names no folder."""
    settings = {key: ckpt.settings[key] for key in RECORDED if key in ckpt.settings}
    head = {"pooling": ckpt.head.pooling, "max_length": max_length, "max_answer": ckpt.head.max_answer}
    return head | {"rehearsal": ckpt.rehearsal, "settings": settings, "defaults": ckpt.defaults._asdict()}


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


def write_tokenizer(tokenizer: Tokenizer, head: str | None, segments: int, max_length: int, folder: Path) -> None:
    if segments > 1:  # the definition must give the segment ids that `join` implies, where RoBERTa's gives only 0
        cls, sep = tokenizer.specials["cls"], tokenizer.specials["sep"]
        tokenizer.backend.post_processor = processors.TemplateProcessing(
            single=[cls, "$A", sep],
            pair=[cls, "$A", *[sep] * len(tokenizer.pair_separator), "$B:1", f"{sep}:1"],
            special_tokens=[(cls, tokenizer.cls_id), (sep, tokenizer.sep_id)],
        )
    files.write_text(folder / "tokenizer.json", json.dumps(tidying(tokenizer, head), ensure_ascii=False))
    settings = {
        "tokenizer_class": TOKENIZER_CLASS,
        "model_max_length": max_length,
        "model_input_names": input_names(segments),
        **{f"{role}_token": name for role, name in tokenizer.specials.items()},
    }
    if getattr(tokenizer.backend.pre_tokenizer, "add_prefix_space", False):
        settings["add_prefix_space"] = True  # or transformers would switch it off
    files.write_json(folder / "tokenizer_config.json", settings)
