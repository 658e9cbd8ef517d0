"""The library's side of a Run: its handle, its callbacks, and the ways that it ends."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Set
from ctypes import c_char_p, c_void_p
from typing import Any, NoReturn

from torch import Tensor

from sgang import _library as c
from sgang._codec import Reader, Writer
from sgang._group import Group, size
from sgang._run.signals import raise_deferred

RESUMABLE = 75


class RunHandle:
    def __init__(
        self,
        ranks: Group,
        keys: Mapping[str, object],
        sections: Callable[[], dict[str, Any]],
        optimized: Callable[[], Set[Tensor]],
        load: Callable[[Reader], None],
    ) -> None:
        self._library = c.library()
        self._writer: Writer | None = None
        self._failure: BaseException | None = None
        self.told_to_leave = self.failed = False
        self.progress = c.Progress()

        def save(state: int) -> None:
            # Alone, all of the state is copied anyway, and PyTorch's CUDA will do for that.
            self._writer = Writer(state, size() > 1, optimized())
            self._writer.write(sections())

        self._callbacks = self._callback(save), self._callback(lambda state: load(Reader(state)))
        self.pointer = c_void_p()
        c.check(self._library.sgang_run_open(ranks.handle, *self._callbacks, None, self.pointer))
        for key, value in keys.items():
            if value is not None:
                text = str(value).encode()
                c.check(self._library.sgang_run_set(self.pointer, key.encode(), text))
        self.refresh()

    def _callback(self, work: Callable[[int], None]) -> Any:
        def call(_: int, state: int) -> int:
            try:
                work(state)
            except BaseException as error:
                self._failure = error
                if isinstance(error, Exception):
                    self.report_failure(str(error))
                return 1
            return 0

        return c.Callback(call)

    def report_failure(self, cause: str) -> None:
        if not self.failed:
            self._library.sgang_run_fail(self.pointer, cause.encode(errors="replace"))
        self.failed = True

    def fail(self, cause: str) -> NoReturn:
        """For what would happen again after a restart. The job fails with this cause."""
        self.report_failure(cause)
        raise c.Error(cause)

    def refresh(self) -> None:
        self._library.sgang_run_progress(self.pointer, self.progress)

    def get(self, key: str) -> str:
        value = c_char_p()
        c.check(self._library.sgang_run_get(self.pointer, key.encode(), value))
        return (value.value or b"").decode()

    def call(self, function: Any, *arguments: Any) -> bool:
        """For a function that may save or load. False if it has brought a new generation."""
        status = function(self.pointer, *arguments)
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
        raise_deferred()
        sys.exit(RESUMABLE if status == c.STOPPED else 0)

    def seek(self, epoch: int) -> None:
        self._library.sgang_run_seek(self.pointer, epoch, 0)
        self.refresh()

    def report(self, name: str, value: float) -> None:
        c.check(self._library.sgang_run_report(self.pointer, name.encode(), value))

    def close(self) -> None:
        self._library.sgang_run_close(self.pointer)
        self.pointer = c_void_p()
