"""The defaults that a checkpoint stores for what follows it. They pass through --init, best.pt and export."""

from typing import NamedTuple

from model import Config

PAPERS_LR = 3e-5  # in fine-tuning (Table 2)
PAPERS_WIDTH = 512  # its smallest model's hidden size


class Defaults(NamedTuple):
    length: int  # the positions that have been trained
    # For finetune.py.
    is_papers: bool  # whether GLUE and SQuAD get the paper's protocol
    lr: float  # for any other fine-tuning, if that has 2,000 steps
    dropout: float = 0.1
    pooling: str = "cls"
    # For train.py --init. None leaves it to the recipe.
    init_lr: float | None = None
    init_fast_lr: float | None = None  # with --recipe fast
    init_dropout: float | None = None


def lr_for(config: Config) -> float:
    """From the paper's 3e-5 at a hidden size of 768, to 3e-4 at 128."""
    return PAPERS_LR * (768 / max(128, config.hidden)) ** 1.285


def of_published(config: Config, pooling: str | None) -> Defaults:
    """Its pretraining goes on at the rate of its fine-tuning."""
    is_papers = config.hidden >= PAPERS_WIDTH
    for_init = {"init_lr": lr_for(config), "init_dropout": config.dropout}
    return Defaults(config.max_length, is_papers, lr_for(config), pooling=pooling or "cls", **for_init)


def of_pretrained(config: Config, length: int) -> Defaults:
    """After the paper's pretraining, on sequences of that length."""
    return Defaults(length, config.hidden >= PAPERS_WIDTH, lr_for(config))
