"""Reads and writes object stores, and reads the Hugging Face Hub. It is imported only when a path is a URL."""
