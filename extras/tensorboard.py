"""--tensorboard: a run's log as TensorBoard events."""

from pathlib import Path
from typing import Any

from support.cli import UserError


class Board:
    def __init__(self, folder: Path, step: int, writes: bool) -> None:
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError:
            raise UserError("--tensorboard needs an extra: pip install tensorboard") from None
        self.writer = SummaryWriter(str(folder / "tensorboard"), purge_step=step + 1) if writes else None

    def add(self, step: int, line: dict[str, Any]) -> None:
        for name, value in line.items():
            if self.writer and isinstance(value, int | float):
                self.writer.add_scalar(name, value, step)

    def close(self) -> None:
        if self.writer:
            self.writer.close()
