"""The limit that the readers of job logs share with the engine. They do not import Numba."""

MAX_NODES = 1 << 20
