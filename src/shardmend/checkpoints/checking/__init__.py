"""Verifying one checkpoint, and choosing the commands to suggest next."""
