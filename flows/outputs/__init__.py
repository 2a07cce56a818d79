"""The run directory and its atomic replacement."""
