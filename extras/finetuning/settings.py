"""All of finetune.py's flags: the paper's, of which some take more here, and those beyond it."""

from dataclasses import dataclass
from functools import partial

import finetune
from finetune import GLUE, MIN_LENGTH, output, paper, shorter
from support import cli
from support.cli import Role

TASK_CHOICES = [*GLUE, "squad", "custom", "glue"]

LR_HELP = (
    "the peak learning rate. If you give several, the best on a slice of the training set is used "
    "(default: 3e-5 for the paper's models and tasks; otherwise it follows the model and the number of steps)"
)
LENGTH_HELP = (
    "the most tokens in a sequence (default: 128 for GLUE and 384 for SQuAD, "
    "or the length that the model was trained on, if that is less or the task is your own)"
)
BATCH_HELP = "sequences per step (default: 32; 16 for SQuAD; fewer if they are long)"
DROPOUT_HELP = "the dropout probability (default: the checkpoint's, usually 0.1)"
PATIENCE_HELP = (
    "stop after this many dev scores in a row below the best "
    "(default: 5 for the paper's models and tasks; otherwise it stops after a quarter of all steps with no gain)"
)

own = partial(cli.option, group="your own task and files", role=Role.INPUT, only_for="custom")


@dataclass(frozen=True)
class Settings(finetune.Settings):
    task: tuple[str, ...] = paper(
        cli.REQUIRED, "one or more; glue means all eight", TASK_CHOICES, Role.INPUT, nargs="+"
    )
    ckpt: str = paper(
        cli.REQUIRED, "a path, a name such as day5.pt under runs/, or a Hugging Face model", cli.path, Role.INPUT
    )
    lr: float = paper(finetune.Settings.lr, LR_HELP, cli.positive, nargs="+")
    batch_size: int = paper(finetune.Settings.batch_size, BATCH_HELP, cli.count)
    max_length: int = paper(finetune.Settings.max_length, LENGTH_HELP, cli.at_least(MIN_LENGTH))
    dropout: float = paper(finetune.Settings.dropout, DROPOUT_HELP, cli.probability)
    patience: int = paper(finetune.Settings.patience, PATIENCE_HELP, cli.count)

    pooling: str = shorter(
        "cls", "classify the first token or the tokens' mean (default: the model's own)", ["cls", "mean"]
    )
    freeze_embeddings: bool = shorter(False, "the token embeddings stay as pretrained", bool)
    eval_only: bool = shorter(False, "score a model that is already fine-tuned", bool)
    dev_from_train: bool = shorter(False, "score held-out training rows, so that tuning never sees dev", bool)

    kind: str | None = own(None, "what is predicted", ["class", "score", "labels", "tags"])
    text_column: tuple[str, ...] = own((), "the one or two columns of text, by name or number", nargs="+")
    label_column: tuple[str, ...] = own(
        (), "the column of labels, or a 0/1 column for each label", nargs="+", action="extend"
    )
    missing_label: tuple[str, ...] | None = own(
        None, "values that mean no label, such as NA", nargs="*", metavar="VALUE"
    )
    split_column: str | None = own(None, "the column that says train, dev or test; '' for none")
    group_column: str | None = own(None, "the column that names the sentence, if a row is one word")
    folds: int | None = own(None, "cross-validate in this many parts", cli.at_least(2), role=Role.RESULT)
    encoding: str | None = own(None, cli.ENCODING_HELP, cli.encoding, only_for=None)

    save_best: bool = output(False, "keep each seed's best model", bool)
    predict: bool = output(False, "for GLUE's leaderboard: write the test set's predictions", bool)
    predictions: str | None = output(None, "write the input with its predictions to this .csv or .jsonl", cli.path)
