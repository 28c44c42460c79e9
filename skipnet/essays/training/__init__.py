"""From scored essays to a run."""
