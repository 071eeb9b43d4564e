"""Compiles the grammar on standard input, as a process that may crash or run out of time in its stead.

It is run by path and imports nothing of Octavo's, so that it starts quickly.
"""

import json
import resource
import sys
import threading

from llguidance import LLMatcher

CPU_SECONDS = 5
STACK_BYTES = 2 * 1024 * 1024  # A fraction of a real thread's, so that what passes here is safe there.


def main() -> None:
    grammar = sys.stdin.buffer.read().decode()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
    threading.stack_size(STACK_BYTES)
    threading.Thread(
        target=lambda: print(json.dumps(LLMatcher.validate_grammar_with_warnings(grammar)))
    ).start()


if __name__ == "__main__":
    main()
