"""The rules for a DeepSpeed config."""
