"""The decoder, its controllers, and its teacher-forced pass."""
