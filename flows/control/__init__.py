"""`joulery control`: the loop that holds a Slurm cluster to the batch power limit."""
