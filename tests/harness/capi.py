"""The programs of tests/capi, as ranks under the stand-in supervisor."""

import os
from collections.abc import Callable

from harness.paths import BUILD


def program(name: str, *arguments: str) -> Callable[[], object]:
    path = str(BUILD.absolute() / f"tests/capi/capi-{name}")
    # UCX and the sanitizers would both intercept mmap and crashes.
    sanitized = {"UCX_MEM_EVENTS": "n", "UCX_HANDLE_ERRORS": "none"}
    return lambda: os.execve(path, [path, *arguments], {**os.environ, **sanitized})
