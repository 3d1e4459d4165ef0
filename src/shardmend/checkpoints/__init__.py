"""The operations on a path: find its checkpoint, then open, check or merge it."""
