"""Corral on Ray Serve, which places, scales and restarts the replicas. Needs `corral[ray]`."""
