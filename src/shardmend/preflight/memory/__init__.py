"""`plan`: estimate the memory of a training step from what the frameworks allocate in each of its phases."""
