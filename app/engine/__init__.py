"""Turns jobs into tokens and vectors. It does no I/O and uses no ctypes: start at `generator`."""
