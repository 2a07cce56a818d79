"""`joulery caps`: power and runtime at any cap, from a cap sweep."""
