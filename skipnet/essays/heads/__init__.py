"""From an essay's features to a score, and how sure that score is."""
