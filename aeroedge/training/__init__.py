"""Training the shipped architectures. Only `settings` loads without torch."""
