"""Changes to other libraries' objects that last for one loop."""

from __future__ import annotations

import contextlib
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

_ABSENT = object()


class Patches:
    def __init__(self) -> None:
        self._undo: list[Callable[[], object]] = []

    def replace(self, owner: Any, name: str, value: Any) -> None:
        before = vars(owner).get(name, _ABSENT)

        def put(new: Any) -> None:
            if isinstance(owner, type):
                delattr(owner, name) if new is _ABSENT else setattr(owner, name, new)
            elif new is _ABSENT:
                del vars(owner)[name]
            else:
                # Some objects refuse an assignment, or pass it on to another.
                vars(owner)[name] = new

        put(value)
        # What has been put on top since then still calls this one.
        self.on_undo(lambda: put(before) if vars(owner).get(name) is value else None)

    def wrap(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        """Calls of that method go to around(method, *arguments)."""
        method = getattr(owner, name)

        @functools.wraps(method)
        def wrapper(*arguments: Any, **options: Any) -> Any:
            return around(method, *arguments, **options)

        @functools.wraps(method)
        def bound(_: Any, *arguments: Any, **options: Any) -> Any:
            return around(method, *arguments, **options)

        is_class = isinstance(owner, type)
        self.replace(owner, name, wrapper if is_class else types.MethodType(bound, owner))

    def on_undo(self, undo: Callable[[], object]) -> None:
        self._undo.append(undo)

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()


@contextlib.contextmanager
def patched() -> Iterator[Patches]:
    patches = Patches()
    try:
        yield patches
    finally:
        patches.undo()
