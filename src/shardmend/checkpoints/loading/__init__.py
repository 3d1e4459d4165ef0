"""From a path to one checkpoint's metadata."""
