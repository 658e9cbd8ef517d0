"""The `sgang` that pip puts on PATH. It becomes the real one, which is inside the package."""

import os
import signal
import sys


def main() -> None:
    command = os.path.join(os.path.dirname(os.path.abspath(__file__)), "sgang", "bin", "sgang")
    if not os.path.exists(command):
        sys.exit(
            "this sgang was built without the command, which needs yaml-cpp and CLI11. "
            "Install the wheel, or install those and build again."
        )
    # Python ignores these, and the command and its jobs would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execv(command, [command, *sys.argv[1:]])
