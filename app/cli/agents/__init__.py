"""The coding agents that `corral connect` writes settings for."""
