"""A run over time: which checkpoints it has, and which of them to use."""
