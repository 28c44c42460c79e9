"""Hypothesis settings under which every run tries the same few examples."""

from hypothesis import settings

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=30)
