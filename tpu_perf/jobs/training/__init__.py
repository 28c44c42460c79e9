"""Training a ranker: its defaults, batches, loss and validation."""
