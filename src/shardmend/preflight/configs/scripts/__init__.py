"""The rules for training scripts and notebooks. The code is parsed, and never imported or run."""
