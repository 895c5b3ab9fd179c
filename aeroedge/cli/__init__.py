"""The `aeroedge` command. It only parses and prints."""
