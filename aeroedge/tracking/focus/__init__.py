"""Large video frames on a budget: a few tiles are searched in each, and objects are carried between looks."""
