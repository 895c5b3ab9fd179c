"""Large video frames on a budget: a few tiles are searched in each, and objects elsewhere are carried by prediction.

A pass is one run of the network, on a tile or on the whole frame.
"""
