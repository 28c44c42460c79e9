"""Files in, labelled pixels out. Importing this does not import JAX."""
