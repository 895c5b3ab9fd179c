"""Multi-object tracking from a moving camera: stable ids, a record of each object, and where to search next."""
