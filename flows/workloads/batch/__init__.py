"""`[batch]`: a batch queue under a power limit."""
