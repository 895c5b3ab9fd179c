"""Defaults that the command line shows. They live apart, so that showing them loads no ONNX library."""

DEFAULT_MAX_FRAMES = 500
DEFAULT_WORKSPACE_MB = 1024  # TensorRT's own default is all the memory, which a Jetson shares with its system
DEFAULT_TUNING_STEPS = 300
