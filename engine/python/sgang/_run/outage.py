"""Waits for a data set whose file system fails for some seconds, as base/outage.h does."""

from __future__ import annotations

import errno
import os
import sys
import time

_CAUSES = (
    "EIO",
    "ESTALE",
    "EACCES",
    "EPERM",
    "EROFS",
    "ENOENT",
    "ENOTDIR",
    "ETIMEDOUT",
    "ENOTCONN",
)


class Outage:
    """The pauses between tries, from the first failure on."""

    def __init__(self) -> None:
        self._deadline: float | None = None

    def end(self) -> None:
        self._deadline = None

    def wait(self, error: OSError) -> bool:
        """Sleeps until it is time for the next try. False, at once, if there is to be none."""
        # By the text, which is all that a loader's worker passes on.
        if not any(os.strerror(getattr(errno, name)) in str(error) for name in _CAUSES):
            return False
        if self._deadline is None:
            given = os.environ.get("SGANG_OUTAGE_SECONDS", "")
            seconds = int(given) if given.isdecimal() else 30
            self._deadline = time.monotonic() + seconds
            cause = str(error).strip().splitlines()[-1]
            print(f"{cause}; trying again for up to {seconds} s", file=sys.stderr)
        if time.monotonic() >= self._deadline:
            return False
        time.sleep(0.2)
        return True
