"""The defaults that a checkpoint stores for what follows it. They pass through --init, best.pt and export."""

from typing import NamedTuple

from model import Config

PAPERS_LR = 3e-5  # in fine-tuning (Table 2)
PAPERS_WIDTH = 512  # its smallest model's hidden size
PUBLISHED_INIT_LR = 2e-5  # a published model was most often trained far longer, and at a larger batch size
FAST_INIT_SHARE = 0.2  # of a fast run's learning rate, for going on from its weights
FAST_FINE_TUNING_SHARE = 0.3  # and for fine-tuning them: they are large, and a low rate would hardly move them
FAST_FINE_TUNING_LR = 1.5e-3  # at most, at a hidden size of 128


class Defaults(NamedTuple):
    length: int  # the positions that have been trained
    # For finetune.py.
    is_papers: bool  # whether GLUE and SQuAD get the paper's protocol
    lr: float  # for any other fine-tuning, if it has finetune.USUAL_STEPS
    dropout: float = 0.1
    pooling: str = "cls"
    # For train.py --init. None leaves it to the recipe.
    init_max_lr: float | None = None
    init_fast_lr: float | None = None  # with --recipe fast
    init_dropout: float | None = None


def by_width(lr: float, hidden: int) -> float:
    """A rate of the fast recipe that suits a hidden size of 128 falls in proportion as that grows."""
    return lr * 128 / max(128, hidden)


def lr_for(config: Config) -> float:
    """From the paper's 3e-5 at a hidden size of 768, to 3e-4 at 128."""
    return PAPERS_LR * (768 / max(128, config.hidden)) ** 1.285


def of_published(config: Config, pooling: str | None) -> Defaults:
    is_papers = config.hidden >= PAPERS_WIDTH
    for_init = {"init_max_lr": PUBLISHED_INIT_LR, "init_dropout": config.dropout}
    return Defaults(config.max_length, is_papers, lr_for(config), pooling=pooling or "cls", **for_init)


def after_pretraining(
    config: Config, arch: str, objective: str, recipe: str, lr: float, length: int, start: Defaults | None
) -> Defaults:
    """`start` is what the run's first weights had, unless they were fresh."""
    is_papers = arch == "bert" and recipe == "paper" and config.hidden >= PAPERS_WIDTH
    found = start or Defaults(length, is_papers, lr_for(config), pooling="cls" if recipe == "paper" else "mean")
    found = found._replace(length=max(found.length, length))
    if recipe == "paper":
        return found
    fine_tuning_lr = min(FAST_FINE_TUNING_SHARE * lr, by_width(FAST_FINE_TUNING_LR, config.hidden))
    if fine_tuning_lr > found.lr:
        found = found._replace(is_papers=False, lr=fine_tuning_lr)
    if "repeated" in objective.split("+"):  # it has learnt to match equal tokens, which dropout makes unequal
        found = found._replace(dropout=0.0)
    if not found.init_fast_lr:  # lowered only once
        found = found._replace(init_fast_lr=lr if start else FAST_INIT_SHARE * lr)
    return found
