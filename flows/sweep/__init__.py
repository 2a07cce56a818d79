"""Runs variants of one site with several seeds, and compares them."""
