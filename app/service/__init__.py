"""What the server does for a request, whichever API it came through. Start at `service.py`."""
