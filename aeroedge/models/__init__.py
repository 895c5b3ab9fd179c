"""The networks that aeroedge ships, and their checkpoints. Only `catalog` loads without torch."""
