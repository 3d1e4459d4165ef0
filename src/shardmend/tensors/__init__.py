"""Tensors, their chunks and the geometry of both. This package does no I/O and knows no checkpoint format."""
