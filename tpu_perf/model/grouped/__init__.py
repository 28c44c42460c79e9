"""The layout ranker: a cost for each option of each group of tied ops."""
