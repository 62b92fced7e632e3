"""Prometheus instruments on an injected registry."""
