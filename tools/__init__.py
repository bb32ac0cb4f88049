"""One command each, run as `python -m tools.NAME`."""
