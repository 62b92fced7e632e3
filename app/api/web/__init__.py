"""The built-in page: its files, and the routes that only it uses."""
