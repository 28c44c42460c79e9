"""For a researcher's own model: jraph batches, our training loop, and error analysis."""
