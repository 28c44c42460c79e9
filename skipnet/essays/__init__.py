"""Scores essays with DistilBERT, and says how far the scores can be trusted."""
