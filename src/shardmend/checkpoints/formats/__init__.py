"""One module for each layout of files. A reader says where the pieces lie; it reads no bulk data."""
