"""From jobs to tokens: scheduling, caching, sampling and text. No I/O, no ctypes."""
