"""Whether a graph keeps the model's accuracy, and whether a plan computes its graph."""
