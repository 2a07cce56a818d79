"""Slurm's output formats and host lists."""
