"""The command line. Each command is one thin module that calls the library and prints the result."""
