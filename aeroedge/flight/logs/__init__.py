"""Poses for recorded video: from telemetry logs, onboard logs and DJI's subtitles."""
