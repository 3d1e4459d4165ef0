"""The rules for the config of `accelerate launch`."""
