"""Power, heat, clocks and memory. Nothing here needs root or changes a setting."""
