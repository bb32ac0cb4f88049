"""Plumbing, which nobody needs to learn the method. The files here serve all commands, and each folder one job."""

from pathlib import Path

# Subclasses of extras.system.System may import support.tokenizer and support.checkpoint, so those names stay valid.
__path__.extend(str(Path(__file__).with_name(folder)) for folder in ("corpus", "weights"))
