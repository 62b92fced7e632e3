"""The load generator behind `corral bench`."""
