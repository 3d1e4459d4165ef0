"""The description of a checkpoint and its geometry. No I/O and no format names."""
