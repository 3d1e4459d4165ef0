"""Finding damage in a checkpoint's data, and working out what is still intact."""
