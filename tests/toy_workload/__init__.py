"""A synthetic workload that shows what a new one needs."""
