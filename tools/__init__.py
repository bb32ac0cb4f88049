"""One command each, run as `python -m tools.NAME`."""

import support.threads  # noqa: F401
