"""The steps of a compression run, and the strategies that order them."""
