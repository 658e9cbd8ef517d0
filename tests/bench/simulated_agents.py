"""Stands in for srun: one process that answers the supervisor as all of an engine job's agents.

Prints what the supervisor spends while they only beat, and on a generation."""

import json
import os
import resource
import selectors
import socket
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

# As long as that of a rank with shared memory and one port.
ADDRESS = "ab" * 300
SUPERVISOR = Path(f"/proc/{os.getppid()}")


def cpu_seconds() -> float:
    fields = (SUPERVISOR / "stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


class Agents:
    def __init__(self, count: int) -> None:
        self.selector = selectors.DefaultSelector()
        self.sockets: list[socket.socket] = []
        self.block = bytearray(1 << 20)
        self.received = self.issued = 0
        self.next_beat = 0.0
        for task in range(count):
            agent = socket.create_connection(
                ("127.0.0.1", int(os.environ["SGANG_SUPERVISOR_PORT"]))
            )
            self.sockets.append(agent)
            self.selector.register(agent, selectors.EVENT_READ)
            hello = {"type": "hello", "secret": os.environ["SGANG_SECRET"], "task": task}
            hello |= {
                "launch": int(os.environ["SGANG_LAUNCH"]),
                "endpoint": {"node": f"n{task // 8}"},
            }
            agent.sendall(json.dumps(hello).encode() + b"\n")

    def all_say(self, **message: Any) -> None:
        line = json.dumps(message).encode() + b"\n"
        for agent in self.sockets:
            agent.sendall(line)

    def listen_until(self, enough: Callable[[], bool]) -> None:
        while not enough():
            if time.monotonic() > self.next_beat:
                self.next_beat = time.monotonic() + 1
                self.all_say(type="beat")
            for key, _ in self.selector.select(0.05):
                got = os.readv(key.fd, [self.block])
                assert got, "the supervisor has dropped an agent"
                self.received += got
                self.issued += self.block.count(b'"issue"}', max(got - 4096, 0), got)


def main() -> None:
    if "--mpi=list" in sys.argv:
        return
    [count] = [int(word[9:]) for word in sys.argv if word.startswith("--ntasks=")]
    resource.setrlimit(
        resource.RLIMIT_NOFILE, (count + 64, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
    )
    agents = Agents(count)
    began = time.monotonic()
    agents.listen_until(lambda: time.monotonic() > began + 3)

    began, before = time.monotonic(), agents.received
    agents.all_say(type="ready", address=ADDRESS, cause="")
    agents.listen_until(lambda: agents.issued == count)
    figures = {
        "generation_s": round(time.monotonic() - began, 3),
        "generation_mb": round((agents.received - before) / 1e6, 1),
    }

    began, spent = time.monotonic(), cpu_seconds()
    agents.listen_until(lambda: time.monotonic() > began + 10)
    figures["idle_share_of_a_core"] = round((cpu_seconds() - spent) / 10, 3)
    [peak] = [line for line in (SUPERVISOR / "status").read_text().splitlines() if "VmHWM" in line]
    print(json.dumps(figures | {"peak_mib": round(int(peak.split()[1]) / 1024)}))


if __name__ == "__main__":
    main()
