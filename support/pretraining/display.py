"""What a pretraining run shows: a bar on a terminal, plain lines elsewhere, and TensorBoard events on request."""

import contextlib
import sys
from pathlib import Path
from typing import Any

from tqdm import tqdm

from support.cli import UserError, show_duration


class Display:
    def __init__(self, shown: bool) -> None:
        self.shown = shown
        self.bar: tqdm[Any] | None = None
        self.board: Any = None
        self.figures = ""

    def say(self, message: str) -> None:
        if self.shown:
            with contextlib.suppress(OSError):  # a closed terminal or pipe must not cost the run its last save
                tqdm.write(message)

    def begin(self, folder: Path, step: int, tensorboard: bool) -> None:
        if step:
            self.say(f"found step {step:,} in {folder}")
        if tensorboard:
            self.open_tensorboard(folder, step)

    def open_tensorboard(self, folder: Path, step: int) -> None:
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError:
            raise UserError("--tensorboard needs an extra: pip install tensorboard") from None
        if self.shown:
            self.board = SummaryWriter(str(folder / "tensorboard"), purge_step=step + 1)

    def update(self, step: int, progress: float, seconds: float, line: dict[str, Any]) -> None:
        """Call after each step, with its log line, which may be empty."""
        if not self.shown:
            return
        if "loss" in line:
            self.figures = f"loss {line['loss']:.4f}, {line['tokens_per_second']:,.0f} tokens/s, "
        status = f"step {step:,}: {self.figures}{show_duration(seconds * (1 - progress) / progress)} left"
        if sys.stderr.isatty():
            if self.bar is None:
                self.bar = tqdm(
                    total=1.0, bar_format="{percentage:3.0f}%|{bar}| {desc}", dynamic_ncols=True, miniters=0
                )
            self.bar.set_description_str(status, refresh=False)
            self.bar.update(progress - self.bar.n)
        elif "loss" in line:
            self.say(f"{progress:4.0%} {status}")
        if "val_loss" in line:
            prior = f" (class frequencies alone: {line['val_prior_loss']:.4f})" if "val_prior_loss" in line else ""
            rates = [f"{key[4:].replace('_', ' ')} {line[key]:.1%}" for key in line if key.endswith("accuracy")]
            self.say(f"     step {step:,}: held-out loss {line['val_loss']:.4f}{prior}, {', '.join(rates)}")
        if self.board:
            for name, value in line.items():
                if name != "step" and isinstance(value, int | float):
                    self.board.add_scalar(name, value, step)

    def close(self) -> None:
        for part in (self.bar, self.board):
            if part is not None:
                part.close()
