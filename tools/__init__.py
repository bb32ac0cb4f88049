"""One file a command, run as `python -m tools.NAME`."""
