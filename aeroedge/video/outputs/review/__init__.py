"""An offline page on which a person keeps or rejects each object."""
