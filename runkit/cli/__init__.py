"""Commands: their flags, messages and tables."""
