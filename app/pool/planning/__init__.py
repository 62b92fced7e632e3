"""Gathers memory projections and the devices' state, and asks `placement` for a plan."""
