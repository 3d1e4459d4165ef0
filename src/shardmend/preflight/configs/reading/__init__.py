"""Files as text, and JSON, YAML and Python dicts as one kind of tree that remembers where each value stands."""
