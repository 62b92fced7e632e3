"""What changes a running server: reloads, served folders and pulls. Nothing here knows of HTTP."""
