"""What a flight leaves behind, for placing its video afterwards: telemetry logs, onboard logs and DJI's subtitles."""
