"""A Run's line to the library: its handle, its callbacks, and the ways that it ends."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from ctypes import c_void_p
from typing import Any

from sgang import _library as c
from sgang._codec import Reader, Writer
from sgang._group import Group, size

RESUMABLE = 75


class Line:
    def __init__(
        self,
        ranks: Group,
        keys: Mapping[str, object],
        sections: Callable[[], dict[str, Any]],
        load: Callable[[Reader], None],
    ) -> None:
        self._library = c.library()
        self._writer: Writer | None = None
        self._failure: BaseException | None = None
        self.told_to_leave = False
        self.progress = c.Progress()

        def save(state: int) -> None:
            # Alone, all of the state is copied anyway, and PyTorch's CUDA will do for that.
            self._writer = Writer(state, from_gpu=size() > 1)
            self._writer.write(sections())

        self._callbacks = self._callback(save), self._callback(lambda state: load(Reader(state)))
        self.handle = c_void_p()
        c.check(self._library.sgang_run_open(ranks.handle, *self._callbacks, None, self.handle))
        for key, value in keys.items():
            if value is not None:
                c.check(self._library.sgang_run_set(self.handle, key.encode(), str(value).encode()))
        self.refresh()

    def _callback(self, work: Callable[[int], None]) -> Any:
        def call(_: int, state: int) -> int:
            try:
                work(state)
            except BaseException as error:
                self._failure = error
                return 1
            return 0

        return c.Callback(call)

    def refresh(self) -> None:
        self._library.sgang_run_progress(self.handle, self.progress)

    def between_steps(self, function: Any) -> bool:
        """Calls it. False if that has brought a new generation."""
        status = function(self.handle)
        self._writer = None
        if self._failure is not None:
            failure, self._failure = self._failure, None
            raise failure
        if status == c.OK:
            return True
        if c.check(status) == c.REGROUPED:
            self.refresh()
            return False
        self.told_to_leave = True
        sys.exit(RESUMABLE if status == c.STOPPED else 0)

    def seek(self, epoch: int) -> None:
        self._library.sgang_run_seek(self.handle, epoch, 0)
        self.refresh()

    def report(self, name: str, value: float) -> None:
        c.check(self._library.sgang_run_report(self.handle, name.encode(), value))

    def close(self) -> None:
        self._library.sgang_run_close(self.handle)
        self.handle = c_void_p()
