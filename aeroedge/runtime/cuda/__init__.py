"""The GPU pipeline: preprocessing, network and decoding in one CUDA graph."""
