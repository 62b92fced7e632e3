"""Names the machine's processor, for the benchmark's and the self-test's reports."""

import platform
import re
from pathlib import Path


def processor() -> str:
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text() if info.exists() else "")
    return name[1] if name else platform.processor() or platform.machine()
