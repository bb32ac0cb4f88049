"""Write a checkpoint as a Hugging Face model folder: python -m tools.export day5.pt hf_folder"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from extras import checkpoints
from extras.huggingface import exporting, families, onnx_export, staging
from support import cli
from support.cli import UserError, option

__all__ = ["main"]


@dataclass(frozen=True)
class Settings:
    ckpt: str = option(cli.REQUIRED, "a pretrained or fine-tuned checkpoint", cli.path, positional=True)
    folder: str = option(cli.REQUIRED, "a new or empty folder", cli.path, positional=True)
    encoder_only: bool = option(False, "leave the head out", bool)
    onnx: bool = option(False, "also write model.onnx into the folder", bool)
    overwrite: bool = option(False, "write into a folder that holds files", bool)


def main(argv: Sequence[str] | None = None) -> None:
    settings = Settings(**cli.parse(Settings, __doc__, argv))
    folder = Path(settings.folder)
    inputs = Path(settings.ckpt).glob("*.*")  # none, unless it is a model folder
    if any(folder.resolve() in (path.parent.resolve(), path.resolve().parent) for path in inputs):
        raise UserError(f"{folder} holds the model that is being read: choose another folder")
    if (folder / "tokens.bin").exists() or ((folder / "log.jsonl").exists() and any(folder.glob("*.pt"))):
        raise UserError(f"{folder} holds a run or a corpus, which an export would spoil: choose another folder")
    if staging.holds_files(folder) and not settings.overwrite:
        raise UserError(f"{folder} is not empty: choose another folder, or add --overwrite")
    if settings.onnx:
        onnx_export.check_installed()
    ckpt = checkpoints.load(settings.ckpt)
    model_class = exporting.write(ckpt, folder, with_head=not settings.encoder_only, with_onnx=settings.onnx)
    print(f"wrote a {model_class}{', its model.onnx' if settings.onnx else ''} and its tokenizer to {folder}")
    if ckpt.arch == families.MODERN.arch:
        print(f"Its class is in the folder's {exporting.MODELLING_FILE.name}, so load it with trust_remote_code=True")


if __name__ == "__main__":
    cli.run(main)
