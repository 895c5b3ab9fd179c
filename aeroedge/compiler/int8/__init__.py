"""From frames to ranges, from ranges to layers, and from layers to Q/DQ nodes."""
