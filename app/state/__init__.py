"""What outlives a restart: one SQLite database in `server.state_dir`."""
