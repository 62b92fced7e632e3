"""Shows that llama.cpp used its cache of experts, which it reports as it frees the context."""

import re
from contextlib import contextmanager

import llama_cpp

from app.llama import log

_REPORT = re.compile(rb"hits = (\d+), misses = (\d+) \((\d+) on the CPU\)")
_NAMES = ("expert_hits", "expert_misses", "experts_left_to_the_cpu")


@contextmanager
def counting_experts(counts):
    """Adds to `counts` for the contexts that are freed within it."""

    @llama_cpp.llama_log_callback
    def listen(level, text, _):
        if report := _REPORT.search(text):
            counts.update(dict(zip(_NAMES, map(int, report.groups()), strict=True)))

    llama_cpp.llama_log_set(listen, None)
    try:
        yield
    finally:
        log.capture()
