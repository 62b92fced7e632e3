"""Sources to local files: resolve, download, convert."""
