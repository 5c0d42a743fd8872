"""Checkpoints in the low-bit formats of other libraries."""
