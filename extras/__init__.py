"""Ideas from outside the paper, one file each. They are reached by name, from the tables of systems/ and encoders/."""

from pathlib import Path

# Users' subclasses may import ours as extras.words or extras.modern, so those names stay valid.
__path__.extend(str(Path(__file__).with_name(folder)) for folder in ("systems", "encoders"))
