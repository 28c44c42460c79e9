"""Whether a candidate computes what the default does."""
