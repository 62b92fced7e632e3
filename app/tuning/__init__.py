"""`corral tune`: finds a model's fastest settings on this machine, by timing real workers."""
