"""Recognising a detector's head, and cutting it back to the contract's tensors. Start at cut.py.

level   One of the head's feature maps, with its stride.
cell    One prediction: a place on a level's grid (for one anchor, if there are several), or a query.
tail    The nodes after the last learned layers, which decode boxes and may run NMS.
table   Values with a column for each cell, as (rows, cells).
probe   One generated image, on which our decoding must give the model's own boxes and scores.
"""
