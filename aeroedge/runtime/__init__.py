"""From a frame to detections. Nothing here loads torch unless the torch backend is asked for."""
