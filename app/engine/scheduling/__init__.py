"""Which sequences run, and which of their tokens go into each batch."""
