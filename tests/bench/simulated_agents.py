"""Stands in for srun: one process that answers the supervisor as all of an engine job's agents.

Prints the supervisor's CPU time and the bytes that it sends: for the start, for a recovery, and
while the agents only beat."""

import json
import os
import resource
import select
import socket
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

# As long as that of a rank with shared memory and one port.
ADDRESS = "ab" * 300
PER_NODE = 8
RECOVERIES = 5
SUPERVISOR = Path(f"/proc/{os.getppid()}")


def cpu_seconds() -> float:
    threads = SUPERVISOR.glob("task/*/schedstat")
    return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9


def line(**message: Any) -> bytes:
    return json.dumps(message).encode() + b"\n"


class Agent:
    """With a program that does at once whatever it is told."""

    def __init__(self, task: int, heard: Counter[str]) -> None:
        self.heard = heard
        self.member = 0
        self.unread = b""
        self.ready = line(type="ready", address=ADDRESS, cause="", host=task // PER_NODE + 1)
        port = int(os.environ["SGANG_SUPERVISOR_PORT"])
        self.socket = socket.create_connection(("127.0.0.1", port))
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        launch, secret = int(os.environ["SGANG_LAUNCH"]), os.environ["SGANG_SECRET"]
        endpoint = {"node": f"n{task // PER_NODE}"}
        self.say(line(type="hello", secret=secret, launch=launch, task=task, endpoint=endpoint))

    def say(self, lines: bytes) -> None:
        self.socket.sendall(lines)

    def read(self) -> None:
        data = self.socket.recv(1 << 16)
        assert data, "the supervisor has dropped an agent"
        self.heard["bytes"] += len(data)
        *lines, self.unread = (self.unread + data).split(b"\n")
        for message in map(json.loads, lines):
            self.heard[message["type"]] += 1
            if message["type"] == "start":
                self.member = message["member"]
                self.say(line(type="started", member=self.member, pid=1) + self.ready)
            elif message["type"] == "abort":
                self.say(self.ready)
            elif message["type"] == "issue":
                self.say(line(type="joined", generation=message["generation"], transport="tcp"))


class Job:
    def __init__(self) -> None:
        self.heard: Counter[str] = Counter()
        self.agents: dict[int, Agent] = {}
        self.poll = select.epoll()
        self.next_beat = time.monotonic() + 1

    def listen_until(self, enough: Callable[[], bool]) -> None:
        beat = line(type="beat")
        while not enough():
            if time.monotonic() > self.next_beat:
                self.next_beat = time.monotonic() + 1
                for agent in self.agents.values():
                    agent.say(beat)
            for number, _ in self.poll.poll(0.01):
                self.agents[number].read()

    def measure_generation(self, cause: Callable[[], None]) -> tuple[float, int]:
        """From `cause` until the supervisor has heard that all have joined the next generation."""
        before, spent = self.heard.copy(), cpu_seconds()
        cause()
        self.listen_until(lambda: self.heard["issue"] - before["issue"] == len(self.agents))
        # It is asleep once it has read everything.
        while (SUPERVISOR / "stat").read_text().rpartition(")")[2].split()[0] != "S":
            time.sleep(0.001)
        return cpu_seconds() - spent, self.heard["bytes"] - before["bytes"]

    def start(self, count: int) -> None:
        for task in range(count):
            agent = Agent(task, self.heard)
            self.agents[agent.socket.fileno()] = agent
            self.poll.register(agent.socket, select.EPOLLIN)

    def kill_one(self, step: int) -> None:
        victim = list(self.agents.values())[step]
        stepped = line(type="stepped", step=step)
        victim.say(stepped + line(type="exited", member=victim.member, signal=9))

    def end(self) -> None:
        agent = next(iter(self.agents.values()))
        failed = line(type="failed", reason="the benchmark is over")
        agent.say(failed + line(type="exited", member=agent.member, code=1))
        self.listen_until(lambda: self.heard["release"] == len(self.agents))


def main() -> None:
    if "--mpi=list" in sys.argv:
        return
    [count] = [int(word[9:]) for word in sys.argv if word.startswith("--ntasks=")]
    resource.setrlimit(
        resource.RLIMIT_NOFILE, (count + 64, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
    )
    job = Job()
    start = job.measure_generation(lambda: job.start(count))
    recoveries = [
        job.measure_generation(partial(job.kill_one, step)) for step in range(1, RECOVERIES + 1)
    ]

    began, spent = time.monotonic(), cpu_seconds()
    job.listen_until(lambda: time.monotonic() > began + 4)
    idle = (cpu_seconds() - spent) / (time.monotonic() - began)
    [peak] = [text for text in (SUPERVISOR / "status").read_text().splitlines() if "VmHWM" in text]
    figures = {
        "start": start,
        "recovery": [statistics.median(column) for column in zip(*recoveries, strict=True)],
        "idle_share_of_a_core": idle,
        "peak_mib": int(peak.split()[1]) / 1024,
    }
    print(json.dumps(figures), flush=True)
    job.end()


if __name__ == "__main__":
    main()
