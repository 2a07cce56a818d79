"""Joulery's benchmarks. `python -m benchmarks` times every feature, and `python -m benchmarks.NAME` runs one study."""
