"""Checkpoints to and from Hugging Face's BERT, RoBERTa and DistilBERT folders, without transformers."""

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from model import Config
from support.cli import UserError, first_line
from support.corpus import tokenizer as tokenizers
from support.corpus.tokenizer import Tokenizer
from support.files import make_folder, read_json, replacing, write_json, write_text
from support.tensors import read_tensors
from support.weights import checkpoint
from support.weights.checkpoint import Checkpoint, Head

# Our name for a thing, then BERT's and RoBERTa's, then DistilBERT's.
SETTINGS = {
    "vocab_size": ("vocab_size", "vocab_size"),
    "layers": ("num_hidden_layers", "n_layers"),
    "hidden": ("hidden_size", "dim"),
    "heads": ("num_attention_heads", "n_heads"),
    "feed_forward": ("intermediate_size", "hidden_dim"),
    "positions": ("max_position_embeddings", "max_position_embeddings"),
    "dropout": ("hidden_dropout_prob", "dropout"),
}
LAYER = {
    "qkv": (
        "attention.self.query attention.self.key attention.self.value",
        "attention.q_lin attention.k_lin attention.v_lin",
    ),
    "attention_out": ("attention.output.dense", "attention.out_lin"),
    "attention_norm": ("attention.output.LayerNorm", "sa_layer_norm"),
    "up": ("intermediate.dense", "ffn.lin1"),
    "down": ("output.dense", "ffn.lin2"),
    "output_norm": ("output.LayerNorm", "output_layer_norm"),
}
FAMILIES = {"bert": "Bert", "roberta": "Roberta", "distilbert": "DistilBert"}
HEADS = {  # for each kind of head: the ending of its class, and its parts in the order of FAMILIES
    "mlm": (
        "ForMaskedLM",
        {
            "transform": ("cls.predictions.transform.dense", "lm_head.dense", "vocab_transform"),
            "norm": ("cls.predictions.transform.LayerNorm", "lm_head.layer_norm", "vocab_layer_norm"),
        },
    ),
    "sequence": (
        "ForSequenceClassification",
        {
            "pooler": ("bert.pooler.dense", "classifier.dense", "pre_classifier"),
            "output": ("classifier", "classifier.out_proj", "classifier"),
        },
    ),
    "span": ("ForQuestionAnswering", {"output": ("qa_outputs",) * 3}),
}
MLM_BIAS = {"bert": "cls.predictions.bias", "roberta": "lm_head.bias", "distilbert": "vocab_projector.bias"}
NO_STOCK_CLASS = {
    "modern": "no stock transformers class has its convolutions",
    "convbert": "transformers' ConvBertModel convolves over padding and would give other outputs",
}
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")

Names = dict[str, list[str]]  # each of our weights, and theirs that are stacked to make it


def encoder_names(family: str, config: Config) -> Names:
    distil = family == "distilbert"
    tables = {"tokens": "word", "positions": "position"}
    if config.segments:
        tables["segments"] = "token_type"
    names = {f"encoder.{ours}.weight": [f"{family}.embeddings.{it}_embeddings.weight"] for ours, it in tables.items()}
    modules = {"encoder.norm": [f"{family}.embeddings.LayerNorm"]}
    for layer in range(config.layers):
        stem = f"{family}.{'transformer' if distil else 'encoder'}.layer.{layer}"
        for ours, theirs in LAYER.items():
            modules[f"encoder.layers.{layer}.{ours}"] = [f"{stem}.{part}" for part in theirs[distil].split()]
    return names | weights_and_biases(modules)


def head_names(family: str, kind: str) -> Names:
    column = list(FAMILIES).index(family)
    names = weights_and_biases({ours: [theirs[column]] for ours, theirs in HEADS[kind][1].items()})
    if kind == "mlm":
        names["bias"] = [MLM_BIAS[family]]
    return names


def weights_and_biases(modules: Names) -> Names:
    return {
        f"{ours}.{p}": [f"{it}.{p}" for it in theirs] for ours, theirs in modules.items() for p in ("weight", "bias")
    }


def safetensors() -> Any:
    try:
        import safetensors.torch
    except ImportError:
        raise UserError("Hugging Face weights need an extra: pip install safetensors") from None
    return safetensors.torch


# Import.


def pick_files(names: Sequence[str]) -> list[str]:
    """The configuration, the weights and the tokenizer's files, or nothing if one is missing."""
    weights = [name for name in WEIGHT_FILES if name in names]
    tokenizer = tokenizers.pick_files(names)
    return ["config.json", weights[0], *tokenizer] if "config.json" in names and weights and tokenizer else []


def read(folder: Path, files: Sequence[str]) -> Checkpoint:
    theirs = read_json(folder / "config.json")
    family = theirs.get("model_type", "bert")
    config = read_config(theirs, family, folder)
    stored = read_weights(folder / files[1], family)

    names = encoder_names(family, config)
    if missing := [name for parts in names.values() for name in parts if name not in stored]:
        raise UserError(f"{folder / files[1]} lacks the encoder weight {missing[0]}")
    head = Head(kind=None)
    for kind in HEADS:
        parts = head_names(family, kind)
        is_whole = all(name in stored for (name,) in parts.values())
        if is_whole and not re.search("ForToken|ForMultiple", str(theirs.get("architectures"))):
            names |= parts
            head = Head(kind)
    if "bert.pooler.dense.weight" in stored:  # BERT pretrains its pooler, and its classifiers start from that
        names |= weights_and_biases({"pooler": ["bert.pooler.dense"]})
    weights = {ours: torch.cat([stored[name] for name in parts]).float() for ours, parts in names.items()}
    if head.kind == "sequence":
        labels = [theirs.get("id2label", {}).get(str(i), f"LABEL_{i}") for i in range(len(weights["output.bias"]))]
        head = head._replace(labels=labels, pooling="cls")

    tokenizer = tokenizers.load(folder)
    if tokenizer.size > config.vocab_size:
        raise UserError(f"{folder}: the tokenizer has {tokenizer.size:,} ids but the model {config.vocab_size:,}")
    return Checkpoint(weights, "bert", config, tokenizer.definition(), head)


def read_config(theirs: dict[str, Any], family: str, folder: Path) -> Config:
    if family not in FAMILIES:
        raise UserError(f"{folder} is a {family} model; only {', '.join(FAMILIES)} can be imported")
    supported = {"hidden_act": "gelu", "activation": "gelu", "position_embedding_type": "absolute"}
    for name, value in (supported | {"is_decoder": False, "tie_word_embeddings": True}).items():
        if theirs.get(name, value) != value:
            raise UserError(f"{folder} has {name} {theirs[name]}; only {value} can be imported")
    try:
        shape = {ours: theirs[names[family == "distilbert"]] for ours, names in SETTINGS.items()}
    except KeyError as error:
        raise UserError(f"{folder / 'config.json'} does not give {error}") from None
    return Config(
        **shape,
        first_position=theirs.get("pad_token_id", 1) + 1 if family == "roberta" else 0,
        segments=0 if family == "distilbert" else theirs.get("type_vocab_size", 2),
        norm_eps=theirs.get("layer_norm_eps", 1e-12),
    )


def read_weights(path: Path, family: str) -> dict[str, Tensor]:
    """Under today's names: old files call LayerNorm's weights gamma and beta, and bare encoders have no prefix."""
    load = safetensors().load_file if path.suffix == ".safetensors" else read_tensors
    try:
        stored = load(path)
    except UserError:
        raise
    except Exception as error:  # safetensors' own type cannot be named while it is optional
        raise UserError(f"{path} is truncated or damaged ({first_line(error)})") from None
    renamed = {}
    for name, weight in stored.items():
        name = re.sub(r"\.gamma$", ".weight", re.sub(r"\.beta$", ".bias", name))
        renamed[re.sub(r"^(?=(embeddings|encoder|transformer|pooler)\.)", f"{family}.", name)] = weight
    return renamed


# Export.


def write(source: Checkpoint, folder: Path, with_head: bool = True) -> str:
    """Fill `folder` with a stock model, and return the name of its class."""
    if source.arch != "bert":
        reason = NO_STOCK_CLASS.get(source.arch, "no stock transformers class has its layers")
        raise UserError(f"--arch {source.arch} cannot be exported, as {reason}; --arch bert can, under any recipe")
    config = checkpoint.encoder_of(source).config  # building it checks the weights
    tokenizer = Tokenizer(source.tokenizer)
    weights = dict(source.weights)
    kind = "mlm" if checkpoint.has_mlm_head(source) else source.head.kind
    if not with_head or kind not in HEADS:
        kind = None
    if kind and source.head.pooling == "mean":
        raise UserError("no stock classifier pools by the mean: export with --encoder-only, or fine-tune with cls")

    # RoBERTa counts positions from its padding id. With another tokenizer the model is a BERT, counting from 0.
    family = "bert" if config.segments else "distilbert"
    if config.first_position == tokenizer.pad_id + 1:
        family = "roberta"
    else:
        weights["encoder.positions.weight"] = weights["encoder.positions.weight"][config.first_position :]
        config = dataclasses.replace(config, positions=config.max_length, first_position=0)

    names = encoder_names(family, config)
    if kind:
        names |= head_names(family, kind)
    if missing := names.keys() - weights.keys():
        raise UserError(f"the checkpoint lacks the weight {min(missing)}")
    stored = {
        name if kind else name.removeprefix(f"{family}."): part.clone()
        for ours, parts in names.items()
        for name, part in zip(parts, weights[ours].chunk(len(parts)), strict=True)
    }
    make_folder(folder)
    with replacing(folder / "model.safetensors") as file:
        file.write(safetensors().save(stored, metadata={"format": "pt"}))
    write_tokenizer(tokenizer, config, folder)

    model_class = FAMILIES[family] + (HEADS[kind][0] if kind else "Model")
    theirs = {"model_type": family, "architectures": [model_class], "pad_token_id": tokenizer.pad_id}
    theirs |= {names[family == "distilbert"]: getattr(config, ours) for ours, names in SETTINGS.items()}
    if family == "distilbert":
        theirs |= {"activation": "gelu", "attention_dropout": config.dropout}
    else:
        theirs |= {"hidden_act": "gelu", "attention_probs_dropout_prob": config.dropout}
        theirs |= {"layer_norm_eps": config.norm_eps, "type_vocab_size": config.segments}
        theirs |= {"bos_token_id": tokenizer.cls_id, "eos_token_id": tokenizer.sep_id}
    if kind == "sequence":
        labels = source.head.labels or []
        theirs |= {"id2label": dict(enumerate(labels)), "label2id": {name: i for i, name in enumerate(labels)}}
    write_json(folder / "config.json", theirs)
    return model_class


def write_tokenizer(tokenizer: Tokenizer, config: Config, folder: Path) -> None:
    input_names = ["input_ids", "attention_mask"]
    if config.segments > 1:
        tokenizer.mark_segments()
        input_names.insert(1, "token_type_ids")
    write_text(folder / "tokenizer.json", tokenizer.definition())
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",  # takes tokenizer.json as it is
        "model_max_length": config.max_length,
        "model_input_names": input_names,
        **{f"{role}_token": name for role, name in tokenizer.specials.items()},
    }
    write_json(folder / "tokenizer_config.json", settings)
