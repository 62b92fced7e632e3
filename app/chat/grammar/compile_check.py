"""Finds out whether llguidance can compile a grammar, without putting the server at risk.

Its compiler recurses without limit, so a long chain of references overflows the stack and ends
the process, and some grammars take minutes. A grammar large enough for either is tried in a child.
"""

import resource
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache

from app.chat.grammar.errors import CPU_SECONDS, TOO_COMPLEX
from app.core.children import module_command

_SAFE_LENGTH = 16384
# This is well under a worker's stack, so that what compiles in the child also compiles there.
_STACK_BYTES = 2 * 2**20


def find_fault(source: str) -> str:
    """Returns why the grammar does not compile, or an empty string if it does."""
    if len(source) <= _SAFE_LENGTH:
        return _compile(source)
    return _compile_in_child(source)


def _compile(source: str) -> str:
    from llguidance import LLMatcher

    failed, messages = LLMatcher.validate_grammar_with_warnings(source)
    return messages[0] if failed else ""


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
        fault = thread.submit(_compile, sys.stdin.buffer.read().decode()).result()
    sys.stdout.buffer.write(fault.encode())


if __name__ == "__main__":
    _main()
