"""What the commands do: each job joins data, a model and a run directory."""
