"""Ranking a file's layout configs from a few measurements of them."""
