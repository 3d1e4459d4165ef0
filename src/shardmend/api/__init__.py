"""Holds the public functions, one module for each. `shardmend` imports them on first use."""
