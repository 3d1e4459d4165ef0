"""Independent detectors, each of which looks for one kind of evidence in a parsed run."""
