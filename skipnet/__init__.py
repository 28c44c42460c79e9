"""The same network with less compute."""
