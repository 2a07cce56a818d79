"""The sections and commands that draw no power."""
