def serve() -> None:
    """Serve models."""
