"""Unit conversion factors. Compiled kernels freeze them, and the code cache does not track this file."""

HOUR_S = 3600.0
DAY_S = 86_400.0
J_PER_KWH = 3.6e6
