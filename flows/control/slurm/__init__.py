"""Reads the state of Slurm, and reconciles it with the decisions of the policy."""
