"""One transformer for every family, with its precisions, checkpoints and tokenizer."""
