"""Runs TensorBoard for a job, in whichever Python has it.

    LOGDIR ADDRESS_FILE private|public FIRST_PORT-LAST_PORT

TensorBoard has no login, so a private one is served below a path that nobody can guess. Its own
command would show that path in the list of processes and in a file under /tmp, and would start a
data server that answers anyone on the node.
"""

import json
import os
import random
import secrets
import socket
import sys
import threading
from typing import Any
from urllib.parse import urlsplit


def announce(path: str, fields: "dict[str, Any]") -> None:
    draft = path + ".new"
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
        json.dump({"version": 1, **fields}, file)
    os.replace(draft, path)


def free_port(ports: str) -> int:
    """For the range 0-0 it is 0, which leaves the choice to the kernel."""
    first, last = map(int, ports.split("-"))
    if first == 0:
        return 0
    # Open MPI takes the range from the bottom up.
    middle = (first + last) // 2
    upper = list(range(middle, last + 1))
    random.shuffle(upper)
    for port in [*upper, *range(first, middle)]:
        with socket.socket() as probe:
            try:
                probe.bind(("", port))
            except OSError:
                continue
        return port
    raise OSError(f"every port of {ports} is taken")


def launch(logdir: str, prefix: str, ports: str) -> int:
    from tensorboard import program

    board = program.TensorBoard()
    arguments = ["", "--bind_all", f"--port={free_port(ports)}"]
    board.configure(arguments, logdir=logdir, path_prefix=prefix)
    # Older releases have neither the flag nor the server.
    board.flags.load_fast = "false"
    return int(urlsplit(board.launch()).port or 80)


def main() -> None:
    logdir, address_file, access, ports = sys.argv[1:]
    prefix = "" if access == "public" else "/" + secrets.token_hex(16)
    node = os.environ.get("SLURMD_NODENAME") or socket.gethostname()
    # The ranks have the GPUs, and the first claim on the CPUs.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.nice(10)
    try:
        port = launch(logdir, prefix, ports)
    except Exception as error:
        reason = f"{sys.executable} cannot start it: {error}"
        if __file__.startswith("/.sgang/"):
            reason = f"the host has no tensorboard, and the image's {reason}"
        if isinstance(error, ImportError):
            reason += "; install tensorboard, or have `setup` or `modules` put it on PATH"
        announce(address_file, {"error": reason})
        sys.exit(f"there will be no TensorBoard: {reason}")
    announce(address_file, {"node": node, "port": port, "path": prefix + "/", "logdir": logdir})
    print(f"TensorBoard shows {logdir}; `sgang get` has its address", flush=True)
    threading.Event().wait()


if __name__ == "__main__":
    main()
