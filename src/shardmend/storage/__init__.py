"""Byte ranges in, atomic output out."""
