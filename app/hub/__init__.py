"""Turns a model's source into local files, by finding, downloading or converting them."""
