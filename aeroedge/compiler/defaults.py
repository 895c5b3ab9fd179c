"""Defaults that the command line shows. They live apart, so that showing them loads no ONNX library."""

DEFAULT_TUNING_STEPS = 300
