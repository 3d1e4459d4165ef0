"""Planning and moving tensor bytes."""
