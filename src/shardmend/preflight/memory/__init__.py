"""`plan`: the memory that a training step needs, from what the frameworks allocate in each of its phases."""
