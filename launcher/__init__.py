"""plainbert, installed. `from plainbert import model, objectives` is the library; the rest runs as commands."""

__all__ = ["model", "objectives"]
