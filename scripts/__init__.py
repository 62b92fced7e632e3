"""The scripts that the Makefile runs.

They use only the standard library, since they run before anything is installed.
"""
