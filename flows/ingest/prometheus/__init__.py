"""Prometheus as a source of demand and meter series."""
