"""Handles a run as a whole: finds its checkpoints, orders them, and chooses the one to use."""
