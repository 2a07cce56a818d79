"""`hardware = "popcorns"`: joint server and network placement on the hardware of the Popcorns-Pro paper."""
