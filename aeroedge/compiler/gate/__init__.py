"""The checks of a build: whether a graph keeps the model's accuracy, and whether a plan computes its graph."""
