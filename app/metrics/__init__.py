"""The Prometheus metrics. Each app has a registry of its own, so there is no global state."""
