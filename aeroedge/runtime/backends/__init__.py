"""A backend runs the network from one buffer to another, and does nothing else."""
