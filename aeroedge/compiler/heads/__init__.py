"""Recognising a detector's head, and cutting it back to the contract's tensors."""
