"""The scripts that the Makefile runs.

They use only the standard library, since they run before anything is installed.
"""

import sys

# Here, before any script can import what only POSIX has.
if sys.platform in ("win32", "cygwin", "msys"):
    sys.exit(
        "error: Corral does not run on Windows itself. "
        "Run `wsl --install`, and clone it inside WSL2."
    )
