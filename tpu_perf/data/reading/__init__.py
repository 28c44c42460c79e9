"""Reading and validating one .npz file."""
