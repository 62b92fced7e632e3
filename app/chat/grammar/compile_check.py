"""Finds out whether llguidance can build a grammar's matcher, without putting the server at risk.

Its compiler recurses without limit, so a long chain of references overflows the stack and ends
the process, and some grammars take minutes or gigabytes. A grammar large enough for any of these is
tried in a child.
"""

import resource
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache

from app.chat.grammar.errors import CPU_SECONDS, TOO_COMPLEX
from app.chat.grammar.trial import first_fault, has_unwieldy_terminal
from app.core.children import module_command

_SAFE_LENGTH = 20_000
# This is well under a worker's stack, so that what compiles in the child also compiles there.
_STACK_BYTES = 2 * 2**20


def find_fault(source: str) -> str:
    """Returns why the grammar does not compile, or an empty string if it does."""
    if has_unwieldy_terminal(source.split("\n")):
        return TOO_COMPLEX
    if len(source) <= _SAFE_LENGTH:
        return first_fault(source)
    return _compile_in_child(source)


# An agent sends the same tools with every turn.
@lru_cache(maxsize=32)
def _compile_in_child(source: str) -> str:
    child = subprocess.run(
        module_command(__name__),
        input=source.encode(),
        stdout=subprocess.PIPE,
        start_new_session=True,
    )
    if child.returncode < 0:
        return TOO_COMPLEX
    child.check_returncode()
    return child.stdout.decode()


def _main() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
    threading.stack_size(_STACK_BYTES)
    with ThreadPoolExecutor(1) as thread:
        fault = thread.submit(first_fault, sys.stdin.buffer.read().decode()).result()
    sys.stdout.buffer.write(fault.encode())


if __name__ == "__main__":
    _main()
