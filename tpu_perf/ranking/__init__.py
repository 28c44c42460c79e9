"""Losses, metrics and the Kaggle CSV."""
