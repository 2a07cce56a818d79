"""Workflows on VMs under a power cap: the task graph, the VM types and the simulation engine."""
