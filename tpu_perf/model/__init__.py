"""Features, distinct states, message passing, and the layout and tile networks."""
