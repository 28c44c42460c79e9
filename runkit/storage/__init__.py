"""Run directories, and files that are whole or absent."""
