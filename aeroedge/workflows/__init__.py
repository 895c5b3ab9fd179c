"""Jobs that draw on several layers."""
