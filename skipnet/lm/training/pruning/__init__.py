"""A model that loses the same layers for every input."""
