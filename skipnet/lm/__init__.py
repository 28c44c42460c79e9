"""A decoder in which a skipped layer costs nothing."""
