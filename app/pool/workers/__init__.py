"""Worker processes, and the front's connection to each."""
