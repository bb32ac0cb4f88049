"""Write a checkpoint as a Hugging Face model folder: python -m tools.export day5.pt hf_folder"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from extras import checkpoints
from extras.huggingface import exporting, families, onnx_export
from support import cli, files
from support.cli import UserError, option

__all__ = ["main"]


@dataclass(frozen=True)
class Settings:
    ckpt: str = option(cli.REQUIRED, "a pretrained or fine-tuned checkpoint", cli.path, positional=True)
    folder: str = option(cli.REQUIRED, "a new or empty folder", cli.path, positional=True)
    encoder_only: bool = option(False, "leave the head out", bool)
    onnx: bool = option(False, "also write model.onnx; for an edited network, only that and the tokenizer", bool)
    overwrite: bool = option(False, "write into a folder that holds files", bool)


def main(argv: Sequence[str] | None = None) -> None:
    settings = Settings(**cli.parse(Settings, __doc__, argv))
    folder = Path(settings.folder)
    inputs = Path(settings.ckpt).glob("*.*")  # none, unless it is a model folder
    if any(folder.resolve() in (path.parent.resolve(), path.resolve().parent) for path in inputs):
        raise UserError(f"{folder} holds the model that is being read: choose another folder")
    if (folder / "tokens.bin").exists() or ((folder / "log.jsonl").exists() and any(folder.glob("*.pt"))):
        raise UserError(f"{folder} holds a run or a corpus, which an export would spoil: choose another folder")
    if settings.onnx:
        onnx_export.check_installed()

    def check() -> None:
        if not settings.overwrite:
            raise UserError(f"{folder} is not empty: choose another folder, or add --overwrite")

    with files.staging(folder, exporting.MODEL_FILES, check) as draft:
        account = write(settings, draft)
    print(account)


def write(settings: Settings, draft: Path) -> str:
    """Returns what to tell the user."""
    ckpt = checkpoints.load(settings.ckpt)
    head = None if settings.encoder_only else exporting.head_of(ckpt)
    network = exporting.trained_network(ckpt, head)
    config = network.encoder.config
    reason = exporting.why_not(ckpt, head, exporting.pooling_of(ckpt))
    if reason and not settings.onnx:
        raise UserError(f"transformers cannot load this model, as {reason}. To export it as ONNX alone, add --onnx")

    exporting.write_tokenizer(ckpt, head, config.segments, draft)
    if settings.onnx:
        onnx_export.write(network, head, ckpt.head.labels, exporting.input_names(config.segments), draft / "model.onnx")
    if reason:
        return f"wrote only model.onnx and its tokenizer to {settings.folder}, as {reason}"
    model_class = exporting.write_model(ckpt, config, head, draft)
    account = (
        f"wrote a {model_class}{', its model.onnx' if settings.onnx else ''} and its tokenizer to {settings.folder}"
    )
    if ckpt.arch == families.MODERN.arch:
        account += (
            f"\nIts class is in the folder's {exporting.MODELLING_FILE.name}, so load it with trust_remote_code=True"
        )
    return account


if __name__ == "__main__":
    cli.run(main)
