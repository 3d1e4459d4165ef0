"""Reads byte ranges from disks and object stores, and writes output folders that appear whole or not at all."""
