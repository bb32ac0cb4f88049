"""Everything from outside the paper, one subject each. A command imports a module only when a flag needs it."""
