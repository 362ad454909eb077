"""One module for each command, named after it. A command parses options, calls and prints."""
