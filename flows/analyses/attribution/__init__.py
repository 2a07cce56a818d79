"""`[attribution]`: the energy of each process and program, from one meter."""
