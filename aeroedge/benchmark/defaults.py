"""Defaults that the command line shows. They live apart, so that showing them loads no optional library."""

DEFAULT_CALLS, DEFAULT_SECONDS, DEFAULT_CAMERA_FPS = 200, 5.0, 30.0
DEFAULT_TILED_CALLS = 30  # each is dozens of passes
