"""The sections that draw power. Each has one directory and one line in `registry`."""
