"""How well a scorer agrees with people."""
