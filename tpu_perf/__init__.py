"""Ranks XLA tile and layout configurations. The Python calls are in `tpu_perf.api`."""
