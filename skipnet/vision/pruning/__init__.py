"""Ranking channels and blocks, removing them, and repairing what is left."""
