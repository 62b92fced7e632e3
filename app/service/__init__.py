"""Use cases, free of any dialect."""
