"""Prints each signal that it gets. After a TERM it stays for long enough to get a second."""

import os
import signal
import time

ending = None


def note(number, _):
    global ending
    os.write(1, signal.Signals(number).name[3:].encode() + b"\n")
    if number == signal.SIGTERM:
        ending = time.monotonic() + 10


for name in ("USR1", "USR2", "HUP", "INT", "TERM"):
    signal.signal(getattr(signal, f"SIG{name}"), note)
print("ready")
while ending is None or time.monotonic() < ending:
    time.sleep(0.5)
