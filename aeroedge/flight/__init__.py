"""Map positions for detections: the aircraft's pose from a link, a log or a photo, and rays cast to the ground."""
