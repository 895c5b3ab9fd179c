"""INT8 quantization: calibrating ranges on frames, choosing the layers, and inserting Q/DQ nodes."""
