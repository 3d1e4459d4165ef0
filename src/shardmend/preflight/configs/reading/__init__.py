"""Read files, and parse JSON, YAML and Python dicts into one kind of tree that records the line of each key."""
