"""What the frameworks' own files mean, as pure functions of parsed values. Nothing here reads a file."""
