"""Scores essays with DistilBERT, and says how far the scores can be trusted."""

from skipnet.extras import require

require("essays")
