"""A whole run: training its stages, opening it, and evaluating it."""
