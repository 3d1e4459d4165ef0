"""Verifies a loaded checkpoint's data, and reports the verdict with the commands to run next."""
