"""Does the network that is here compute what transformers' class of it does? transformers need not be installed.

stock.json has the outputs of a small network of each family, whose weights are fixed. They come from the shipped code,
which the tests compare with transformers. So an edit that changes no output still exports, and no other edit does.
`python -m extras.huggingface.stock` writes that file anew. That is only for a change to how the outputs are taken.
"""

import functools
import json
from dataclasses import replace
from pathlib import Path

import torch

from extras.checkpoints import with_head
from extras.encoders import ENCODERS
from extras.huggingface import families
from extras.huggingface.families import Family
from model import Config
from support import files, fingerprint
from support.runtime import seed_of

STOCK = Path(__file__).with_name("stock.json")
TOLERANCE = 3e-5  # so small a network rounds less than a real one
HEADS = [(None, "cls"), ("mlm", "cls"), ("sequence", "cls"), ("sequence", "mean"), ("token", "cls")]

# As deep and as long as BERT-base, since an edit may touch only later layers or far tokens.
SHAPE = {"vocab_size": 50, "layers": 12, "hidden": 16, "heads": 2, "feed_forward": 24, "positions": 514}
SHAPE_OF_BERT: files.Record = SHAPE | {"first_position": 0, "segments": 2, "dropout": 0.0, "norm_eps": 1e-5}
BIASES = dict.fromkeys(["attention_bias", "feed_forward_bias", "norm_bias", "head_bias"], True)
ROTARY = {"local_layers": (1, 2), "reach": 64, "global_base": 160_000.0, "local_base": 10_000.0}
DIFFERENCES: dict[str, files.Record] = {
    families.ROBERTA.title: {"first_position": 2, "segments": 1},
    families.DISTILBERT.title: {"segments": 0},
    families.ELECTRA.title: {"embedding": 8},
    families.MODERNBERT.title: {"segments": 0} | BIASES | ROTARY,
}


def is_unchanged(family: Family, config: Config, head: str | None, pooling: str) -> bool:
    """Of `config`, only the settings that a user has added count: the others go into the export's config.json."""
    head = "token" if head == "span" else head
    stored = files.read_json(STOCK)[key_of(family, head, pooling)]
    small = replace(config, **SHAPE_OF_BERT | DIFFERENCES.get(family.title, {}))
    found = small_outputs(family.arch, small, head, pooling)
    return fingerprint.agree({name: torch.tensor(rows) for name, rows in stored.items()}, found, TOLERANCE)


def key_of(family: Family, head: str | None, pooling: str) -> str:
    return f"{family.title}, {f'{pooling} pooling' if head == 'sequence' else head or 'no head'}"


@functools.cache
def small_outputs(arch: str, config: Config, head: str | None, pooling: str) -> fingerprint.Outputs:
    """Each weight is drawn from its name, and is large enough for every part of the network to show."""
    network = with_head(ENCODERS[arch](config), head, outputs=3, pooling=pooling)
    weights = {}
    for name, weight in network.state_dict().items():
        drawn = 2 * torch.rand(weight.shape, generator=torch.Generator().manual_seed(seed_of(name))) - 1
        if weight.ndim > 1:
            weights[name] = drawn * (3 / weight[0].numel()) ** 0.5
        else:
            weights[name] = 0.2 * drawn + name.endswith("weight")  # a norm's is near 1
    outputs = fingerprint.outputs_of(network, weights, head, fingerprint.MAX_LENGTH)
    return outputs | {"weights": torch.tensor(float(len(weights)))}  # their class has no place for one more


def write() -> None:
    lines = []
    for family in {family.title: family for family in families.FAMILIES.values()}.values():
        config = ENCODERS[family.arch].config_type(**SHAPE_OF_BERT | DIFFERENCES.get(family.title, {}))
        for head, pooling in HEADS:
            found = small_outputs(family.arch, config, head, pooling)
            rounded = {name: rows.double().round(decimals=6).tolist() for name, rows in found.items()}
            lines.append(f' "{key_of(family, head, pooling)}": {json.dumps(rounded)}')
    files.write_text(STOCK, "{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    write()
