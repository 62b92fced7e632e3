"""The `corral` command line: a module for each command, and the helpers that they share."""
