"""Knows the names, shapes, order and ties of the parameters of Transformers models."""
