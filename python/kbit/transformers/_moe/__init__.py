"""4-bit experts between a checkpoint, which has a module for each expert, and a model."""
