"""Hugging Face models in and out, without transformers. This file reads one, and runs no code that comes with it."""

import re
from dataclasses import replace
from pathlib import Path

import torch

from extras.encoders import ENCODERS
from extras.huggingface import families, other_tokenizers
from extras.huggingface.families import FAMILIES, HEAD_CLASSES, Family
from model import Config, MaskedLM
from support import hub, upgrade
from support.checkpoint import Checkpoint, Head, Weights, read_tensors
from support.cli import UserError, first_line, note
from support.defaults import of_published
from support.files import Record, digest, read_json

WEIGHT_FILES = [name + ending for name in ("model.safetensors", "pytorch_model.bin") for ending in ("", ".index.json")]
DEFAULTS: Record = {  # transformers', for settings that a config.json may leave out
    "type_vocab_size": 2,
    "layer_norm_eps": 1e-12,
    "norm_eps": 1e-5,
    "mlp_dropout": 0.0,
    **dict.fromkeys(["attention_bias", "mlp_bias", "norm_bias", "classifier_bias"], False),
}


def load(name: str, path: Path | None) -> Checkpoint:
    """From the folder `path`, or else from the Hub. It has that path and a hash of its files."""
    folder = path or download(name)
    if not (folder / "config.json").exists() or not weight_files(folder):
        raise UserError(f"{name} is not a model folder: it needs config.json, weights and a tokenizer")
    theirs = read_json(folder / "config.json")
    family, config = read_config(theirs, name)
    tokenizer = other_tokenizers.load(folder)
    if tokenizer.size > config.vocab_size:
        raise UserError(f"{name}: the tokenizer has {tokenizer.size:,} ids but the model {config.vocab_size:,}")
    weights, head = our_weights(read_weights(folder, family), theirs, family, config, name)
    if (folder / "modules.json").exists():
        note(
            f"{name} is a sentence-transformers model, of which only the encoder is taken: its pooling, its "
            "normalisation and its length limit are left behind, also in an export"
        )
    files = [folder / file for file in ["config.json", *weight_files(folder), *other_tokenizers.check(folder)]]
    defaults = of_published(config, head.pooling)
    imported = Checkpoint(weights, family.arch, config, tokenizer.definition(), head, defaults)
    imported = replace(imported, path=path, hash=digest(*files))
    record = upgrade.export_record(theirs, other_tokenizers.settings_of(folder), head.kind not in (None, "mlm"))
    return imported if record is None else with_our_record(imported, record)


def with_our_record(imported: Checkpoint, record: Record) -> Checkpoint:
    """An export of ours records what transformers has no key for."""
    pooling = imported.head.pooling if imported.head.kind == "sequence" else record.get("pooling")
    lengths = {key: record.get(key) for key in ("max_length", "max_answer")}
    return replace(
        imported,
        head=imported.head._replace(pooling=pooling, **lengths),
        defaults=upgrade.defaults(record, imported.arch, imported.config, pooling),
        settings=record.get("settings", {}),
        rehearsal=bool(record.get("rehearsal")),
    )


def download(repo: str) -> Path:
    """The small files come first, so that a model that cannot be imported is refused before its weights are fetched."""
    advice = "Give a checkpoint file or a local model folder"
    folder = hub.fetch_model(repo, ["config.json", "modules.json", *other_tokenizers.FILES], advice)
    if not (folder / "config.json").exists():
        return folder
    read_config(read_json(folder / "config.json"), repo)
    other_tokenizers.check(folder)
    for name in WEIGHT_FILES:  # a model may hold its weights in several forms, of which one will do
        if (hub.fetch_model(repo, ["config.json", name], advice) / name).exists():
            return hub.fetch_model(repo, ["config.json", *weight_files(folder)], advice)
    return folder


def weight_files(folder: Path) -> list[str]:
    """One file, or the shards that an index lists, or none."""
    for name in WEIGHT_FILES:
        if not (folder / name).exists():
            continue
        if name.endswith(".json"):
            return sorted({Path(shard).name for shard in read_json(folder / name).get("weight_map", {}).values()})
        return [name]
    return []


def our_weights(stored: Weights, theirs: Record, family: Family, config: Config, name: str) -> tuple[Weights, Head]:
    """The encoder's, and those of the first head that is whole. `theirs` is the config.json."""
    if family is families.MODERNBERT:  # whose output matrix may stand in for the embeddings, and may have no bias
        stored.setdefault("decoder.bias", torch.zeros(config.vocab_size))
        if "decoder.weight" in stored:
            stored.setdefault("model.embeddings.tok_embeddings.weight", stored["decoder.weight"])

    stored = upgrade.export_weights(stored) if family is families.MODERN else stored

    with torch.device("meta"):  # only for the names and shapes of its weights
        encoder = ENCODERS[family.arch](config)
        networks = {"mlm": MaskedLM(encoder), "sequence": encoder.sequence_classifier(1, "cls")}
        networks["span"] = networks["token"] = encoder.token_classifier(1)
    weights = {}
    for ours, blank in encoder.state_dict(prefix="encoder.").items():
        if missing := [part for part in family.names(ours) if part not in stored]:
            raise UserError(f"{name} lacks the encoder weight {missing[0]}")
        weight = torch.cat([stored[part] for part in family.names(ours)]).float()
        weights[ours] = weight if weight.ndim == blank.ndim else weight.view_as(blank)  # ConvBERT's have axes of 1

    head = Head(kind=None, pooling=theirs.get("classifier_pooling", "cls"))
    for kind in possible_heads(theirs, family):
        names = {ours: family.names(ours, kind)[0] for ours in networks[kind].state_dict() if ours not in weights}
        if stored.keys() >= set(names.values()):
            weights |= {ours: stored[part].float() for ours, part in names.items()}
            head = head._replace(kind=kind)
            break
    for ours in (f"{module}.{part}" for module in family.pretrained_head for part in ("weight", "bias")):
        if (stored_name := family.names(ours, "sequence")[0]) in stored:
            weights[ours] = stored[stored_name].float()
    if head.kind in ("sequence", "token"):
        count = len(weights["output.bias"])
        head = head._replace(labels=[theirs.get("id2label", {}).get(str(i), f"LABEL_{i}") for i in range(count)])
    if theirs.get("problem_type") == "multi_label_classification":
        head = head._replace(multi_label=True)
    return weights, head


def possible_heads(theirs: Record, family: Family) -> list[str]:
    """The likeliest first. Heads of several kinds have weights of the same names, so the class counts."""
    classes = str(theirs.get("architectures"))
    if "ForMultiple" in classes:
        return []
    if HEAD_CLASSES["token"] in classes:
        return ["token"]
    kinds = [kind for kind in family.heads if kind != "token"]
    return sorted(kinds, key=lambda kind: HEAD_CLASSES[kind] not in classes)


def read_config(theirs: Record, name: str) -> tuple[Family, Config]:
    model_type = theirs.get("model_type", "bert")
    if model_type not in FAMILIES:
        raise UserError(f"{name} is a {model_type} model; only {', '.join(FAMILIES)} can be imported")
    family = FAMILIES[model_type]
    fixed = family.fixed | {"is_decoder": False, "tie_word_embeddings": True}
    if family is families.CONVBERT:
        fixed["embedding_size"] = theirs.get("hidden_size")
    for key, value in fixed.items():
        if theirs.get(key, value) != value:
            raise UserError(f"{name} has {key} {theirs[key]}; only {value} can be imported")
    try:
        settings = {ours: (DEFAULTS | theirs)[key] for ours, key in family.settings.items()}
    except KeyError as error:
        raise UserError(f"the config.json of {name} does not give {error}") from None

    settings["first_position"] = theirs.get("pad_token_id", 1) + 1 if family is families.ROBERTA else 0
    if family is families.MODERN:  # as train.py has them, so that a seed draws the same head as for the checkpoint
        settings |= {
            "first_position": Config.first_position,
            "positions": settings["positions"] + Config.first_position,
        }
    if family is families.DISTILBERT:
        settings |= {"segments": 0, "norm_eps": 1e-12}
    if family is families.ELECTRA and theirs.get("embedding_size", 128) != settings["hidden"]:
        settings["embedding"] = theirs.get("embedding_size", 128)
    if family is families.MODERNBERT:
        settings |= {"segments": 0, **modernbert_positions(theirs, name)}
    return family, ENCODERS[family.arch].config_type(**settings)


def modernbert_positions(theirs: Record, name: str) -> Record:
    """transformers 5 lists each layer's type and nests the rotary bases. Version 4 gave a period and two numbers."""
    layers = range(theirs["num_hidden_layers"])
    if theirs.get("layer_types"):
        local = [number for number in layers if theirs["layer_types"][number] == "sliding_attention"]
    else:
        local = [number for number in layers if number % theirs.get("global_attn_every_n_layers", 3)]
    settings = {"local_layers": tuple(local), "reach": theirs.get("local_attention", 128) // 2}
    for ours, layer_type, usual in [("global", "full_attention", 160_000), ("local", "sliding_attention", 10_000)]:
        rope = (theirs.get("rope_parameters") or {}).get(layer_type) or {}
        if rope.get("rope_type", "default") != "default":
            raise UserError(f"{name} has rope_type {rope['rope_type']}; only default can be imported")
        base = rope.get("rope_theta", theirs.get(f"{ours}_rope_theta", usual))
        settings[f"{ours}_base"] = float(base or settings["global_base"])
    return settings


def read_weights(folder: Path, family: Family) -> Weights:
    """Under today's names: old files call LayerNorm's weights gamma and beta, and bare encoders have no prefix."""
    bare = r"^(?=(embeddings|embeddings_project|encoder|transformer|pooler|layers|final_norm|tokens|segments|norm)\.)"
    weights = {}
    for file in weight_files(folder):
        for name, weight in read_file(folder / file).items():
            name = re.sub(r"\.gamma$", ".weight", re.sub(r"\.beta$", ".bias", name))
            weights[re.sub(bare, f"{family.prefix}.", name)] = weight
    return weights


def read_file(path: Path) -> Weights:
    if path.suffix != ".safetensors":
        return read_tensors(path)
    load = families.safetensors().load_file
    try:
        return load(path)
    except Exception as error:  # safetensors' own type cannot be named while it is optional
        raise UserError(f"{path} is missing, truncated or damaged ({first_line(error)})") from None
