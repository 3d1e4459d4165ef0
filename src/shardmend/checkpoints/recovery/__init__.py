"""Finding damage, and what survives it."""
