"""What transformers calls our settings and weights, for each family of encoders. Import and export both read this."""

import re
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

from support.cli import UserError

HEAD_CLASSES = {
    "mlm": "ForMaskedLM",
    "sequence": "ForSequenceClassification",
    "span": "ForQuestionAnswering",
    "token": "ForTokenClassification",
}


@dataclass(frozen=True)
class Family:
    """Each table goes from our name to theirs. Several names of theirs are stacked to make one weight of ours."""

    title: str  # as its classes start
    arch: str
    prefix: str  # of the encoder's weights, under a head
    settings: dict[str, str]
    fixed: dict[str, Any]  # their settings of which we have only this value
    ends: dict[str, str]  # the encoder's modules outside its layers
    layers: str
    layer: dict[str, str]
    heads: dict[str, dict[str, str]]
    dropouts: tuple[str, ...] = ("attention_probs_dropout_prob",)  # beside the one in `settings`

    def names(self, ours: str, head: str | None = None) -> list[str]:
        """Their names for one of our weights."""
        if in_layer := re.fullmatch(r"encoder\.layers\.(\d+)\.(.*)", ours):
            return [f"{self.prefix}.{self.layers}.{in_layer[1]}.{name}" for name in look_up(self.layer, in_layer[2])]
        if ours.startswith("encoder."):
            return [f"{self.prefix}.{name}" for name in look_up(self.ends, ours.removeprefix("encoder."))]
        return look_up(self.heads[head or ""], ours)

    @property
    def pretrained_head(self) -> list[str]:
        """Our modules of a classifier that may have been pretrained, such as BERT's pooler."""
        return [module for module in self.heads.get("sequence", {}) if module != "output"]


def safetensors() -> ModuleType:
    try:
        import safetensors.torch
    except ImportError:
        raise UserError("Hugging Face weights need an extra: pip install safetensors") from None
    return safetensors.torch


def look_up(table: dict[str, str], name: str) -> list[str]:
    """A table may name the weight itself, or its module."""
    if name in table:
        return table[name].split()
    module, _, parameter = name.rpartition(".")
    return [f"{theirs}.{parameter}" for theirs in table[module].split()]


SHAPE = {
    "vocab_size": "vocab_size",
    "layers": "num_hidden_layers",
    "hidden": "hidden_size",
    "heads": "num_attention_heads",
    "feed_forward": "intermediate_size",
    "positions": "max_position_embeddings",
}
TOKEN_HEADS = {"span": {"output": "qa_outputs"}, "token": {"output": "classifier"}}
GENERATOR_HEAD = {
    "transform": "generator_predictions.dense",
    "norm": "generator_predictions.LayerNorm",
    "bias": "generator_lm_head.bias",
}

BERT = Family(
    title="Bert",
    arch="bert",
    prefix="bert",
    settings=SHAPE | {"dropout": "hidden_dropout_prob", "segments": "type_vocab_size", "norm_eps": "layer_norm_eps"},
    fixed={"hidden_act": "gelu", "position_embedding_type": "absolute"},
    ends={
        "tokens": "embeddings.word_embeddings",
        "positions": "embeddings.position_embeddings",
        "segments": "embeddings.token_type_embeddings",
        "norm": "embeddings.LayerNorm",
        "project": "embeddings_project",
    },
    layers="encoder.layer",
    layer={
        "qkv": "attention.self.query attention.self.key attention.self.value",
        "attention_out": "attention.output.dense",
        "attention_norm": "attention.output.LayerNorm",
        "up": "intermediate.dense",
        "down": "output.dense",
        "output_norm": "output.LayerNorm",
    },
    heads={
        "mlm": {
            "transform": "cls.predictions.transform.dense",
            "norm": "cls.predictions.transform.LayerNorm",
            "bias": "cls.predictions.bias",
        },
        "sequence": {"pooler": "bert.pooler.dense", "output": "classifier"},
        **TOKEN_HEADS,
    },
)
LM_HEAD = {"transform": "lm_head.dense", "norm": "lm_head.layer_norm", "bias": "lm_head.bias"}
DENSE_HEADS = {"sequence": {"pooler": "classifier.dense", "output": "classifier.out_proj"}, **TOKEN_HEADS}
ROBERTA = replace(BERT, title="Roberta", prefix="roberta", heads={"mlm": LM_HEAD, **DENSE_HEADS})
ELECTRA = replace(BERT, title="Electra", arch="electra", prefix="electra", heads={"mlm": GENERATOR_HEAD, **DENSE_HEADS})
CONVBERT = replace(
    BERT,
    title="ConvBert",
    arch="convbert",
    prefix="convbert",
    fixed=BERT.fixed | {"head_ratio": 2, "conv_kernel_size": 9, "num_groups": 1},
    layer={
        **BERT.layer,
        "span_mix": "attention.self.key_conv_attn_layer.depthwise",
        "span_key.weight": "attention.self.key_conv_attn_layer.pointwise.weight",
        "span_key.bias": "attention.self.key_conv_attn_layer.bias",
        "span_value": "attention.self.conv_out_layer",
        "kernel": "attention.self.conv_kernel_layer",
    },
    heads={"mlm": GENERATOR_HEAD, **TOKEN_HEADS},  # their classifier has GELU where ours has tanh
)
DISTILBERT = replace(
    BERT,
    title="DistilBert",
    prefix="distilbert",
    settings={
        **SHAPE,
        "layers": "n_layers",
        "hidden": "dim",
        "heads": "n_heads",
        "feed_forward": "hidden_dim",
        "dropout": "dropout",
    },
    fixed={"activation": "gelu"},
    dropouts=("attention_dropout",),
    layers="transformer.layer",
    layer={
        "qkv": "attention.q_lin attention.k_lin attention.v_lin",
        "attention_out": "attention.out_lin",
        "attention_norm": "sa_layer_norm",
        "up": "ffn.lin1",
        "down": "ffn.lin2",
        "output_norm": "output_layer_norm",
    },
    heads={
        "mlm": {"transform": "vocab_transform", "norm": "vocab_layer_norm", "bias": "vocab_projector.bias"},
        "sequence": {"pooler": "pre_classifier", "output": "classifier"},
        **TOKEN_HEADS,
    },
)
MODERNBERT_HEAD = {"transform": "head.dense", "norm": "head.norm"}
MODERNBERT = Family(
    title="ModernBert",
    arch="modernbert",
    prefix="model",
    settings={
        **SHAPE,
        "dropout": "mlp_dropout",
        "norm_eps": "norm_eps",
        "attention_bias": "attention_bias",
        "feed_forward_bias": "mlp_bias",
        "norm_bias": "norm_bias",
        "head_bias": "classifier_bias",
    },
    fixed={"hidden_activation": "gelu", "classifier_activation": "gelu", "rope_scaling": None},
    dropouts=("attention_dropout", "embedding_dropout", "classifier_dropout"),
    ends={"tokens": "embeddings.tok_embeddings", "norm": "embeddings.norm", "final_norm": "final_norm"},
    layers="layers",
    layer={
        "attention_norm": "attn_norm",
        "qkv": "attn.Wqkv",
        "attention_out": "attn.Wo",
        "feed_forward_norm": "mlp_norm",
        "up": "mlp.Wi",
        "down": "mlp.Wo",
    },
    heads={
        "mlm": MODERNBERT_HEAD | {"bias": "decoder.bias"},
        **dict.fromkeys(["sequence", "span", "token"], MODERNBERT_HEAD | {"output": "classifier"}),
    },
)

MODERN_LAYER = ["mix_norm", "mix", "attention_norm", "qkv", "attention_out", "feed_forward_norm", "up", "down"]
MODERN = Family(  # no stock class has it, so its classes are in modeling_plainbert.py, mostly with our names
    title="PlainBert",
    arch="modern",
    prefix="model",
    settings=BERT.settings,
    fixed={},
    dropouts=(),
    ends={name: name for name in ("tokens", "segments", "norm", "final_norm")},
    layers="layers",
    layer={name: name for name in MODERN_LAYER},
    heads={
        "mlm": {"transform": "transform", "norm": "transform_norm", "bias": "decoder.bias"},
        "sequence": {"pooler": "pre_classifier", "output": "classifier"},
        **TOKEN_HEADS,
    },
)

FAMILIES = {one.title.lower(): one for one in (BERT, ROBERTA, DISTILBERT, ELECTRA, CONVBERT, MODERNBERT, MODERN)}
FAMILIES |= {"xlm-roberta": ROBERTA, "camembert": ROBERTA}  # all by model_type
BY_ARCH = {one.arch: one for one in (BERT, ELECTRA, CONVBERT, MODERNBERT, MODERN)}
