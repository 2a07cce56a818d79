"""A batch queue with whole-node allocation, under a power limit that is known in advance."""
