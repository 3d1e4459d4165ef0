"""Writing an output folder, and deciding where it may go."""
