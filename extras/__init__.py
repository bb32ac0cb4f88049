"""Everything from outside the paper, one subject each. support.EXTRAS says which flag loads which module."""

import sys
from importlib import import_module
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType

# Users' subclasses may import the systems and the encoders by the names that earlier releases gave them.
FORMER_NAMES = {
    **{f"extras.{name}": f"extras.systems.{name}" for name in "bart distill electra pairs parts sums words".split()},
    **{f"extras.{name}": f"extras.encoders.{name}" for name in "convbert modern modernbert rotary".split()},
    **dict.fromkeys(["extras.masked", "extras.systems.masked"], "extras.system"),
    **dict.fromkeys(["extras.noise", "extras.systems.noise"], "extras.systems.bart"),
    **dict.fromkeys(["extras.repeated", "extras.systems.repeated"], "extras.systems.parts"),
    **dict.fromkeys(["extras.rules", "extras.systems.rules"], "extras.systems.parts"),
    **dict.fromkeys(["extras.aiming", "extras.encoders.aiming"], "extras.encoders.modernbert"),
    **dict.fromkeys(["extras.convolution", "extras.encoders.convolution"], "extras.encoders.convbert"),
    **dict.fromkeys(["extras.own_forward", "extras.encoders.own_forward"], "extras.encoders"),
    "extras.muon": "extras.fast",
}


class FormerNames(Loader):
    """Makes importing a former name give the very module that has today's name."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in FORMER_NAMES else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(FORMER_NAMES[module.__name__])


sys.meta_path.insert(0, FormerNames())
