"""A run beside its baselines: the measurements, the figures and the page."""
