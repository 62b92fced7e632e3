"""The HTTP layer: each dialect's routes and wire formats, and what they share."""
