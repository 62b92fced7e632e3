"""`corral selftest`: checks a device through a real server, on a random model."""
