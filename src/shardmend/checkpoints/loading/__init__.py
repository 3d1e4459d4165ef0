"""Turns a path into one checkpoint's metadata. Start with `load`, which calls `locate`, `seals` and `parts`."""
