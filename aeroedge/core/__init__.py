"""What every layer shares: frames, detections, the network's contract, the manifest and errors."""
