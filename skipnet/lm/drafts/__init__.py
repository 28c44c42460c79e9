"""Training a draft head on the text that its model writes."""
