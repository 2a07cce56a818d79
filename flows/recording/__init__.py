"""Samples the live machine into the files that `joulery attribute` reads."""
