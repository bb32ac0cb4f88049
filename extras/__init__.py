"""Everything from outside the paper, one subject each. support.EXTRAS says which flag loads which module."""

from support import FORMER_NAMES

# Users' subclasses may import the systems and the encoders by the names that earlier releases gave them.
FORMER_NAMES |= {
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
