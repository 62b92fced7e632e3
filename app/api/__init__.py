"""Wire formats and the HTTP plumbing that they share."""
