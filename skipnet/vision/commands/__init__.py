"""One thin module for each command. Importing one does not import JAX."""
