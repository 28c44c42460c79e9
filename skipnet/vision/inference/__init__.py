"""Exporting a model, running it, and measuring it."""
