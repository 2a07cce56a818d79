"""Readers for input files. All tabular formats go through `tables.containers.read_table`."""
