"""Reads the TOML file, the environment and the flags into frozen settings."""
