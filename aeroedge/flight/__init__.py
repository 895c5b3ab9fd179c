"""What the aircraft adds to detections: track ids, and positions on the map."""
