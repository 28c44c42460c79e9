"""One thin module per command. Each imports JAX only to act, so that --help is quick."""
