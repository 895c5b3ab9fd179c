"""Scoring any callable from frame to Detections against labels."""
