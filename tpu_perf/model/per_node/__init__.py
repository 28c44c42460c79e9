"""The layout network with a state for each node: the paper's model, and that of older runs."""
