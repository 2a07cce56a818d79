"""The simulator of jobs on servers and a network."""
