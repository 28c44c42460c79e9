"""Tasks: their files, prompts and metrics."""
