"""Converting a training checkpoint for another layout or world size."""
