"""Policies that place each job and route each transfer while the engine runs."""
