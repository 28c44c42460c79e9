"""From the text of an essay to its score."""
