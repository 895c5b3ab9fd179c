"""Defaults that the command line shows. They live apart, so that showing them loads no optional library."""

DEFAULT_CALLS = 200
DEFAULT_TILED_CALLS = 30  # each is dozens of passes
DEFAULT_SECONDS = 5.0
DEFAULT_CAMERA_FPS = 30.0
