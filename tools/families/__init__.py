"""Derives the table of model families from the installed Transformers."""
