"""From a ranking to a faster program: search, applying a config, and measuring."""
