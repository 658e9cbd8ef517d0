"""A workspace whose commands run inside a sandbox."""

import json
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from harness.paths import SGANG
from harness.workspace import Argument, Result, Workspace, wait_for

ENDED = ("Succeeded", "Failed", "Cancelled")


class Cluster(Workspace):
    def __init__(self, path: Path, *options: Argument, under: Sequence[str] = ()) -> None:
        """`under` is a command that runs the sandbox."""
        super().__init__(path)
        relay = (Path(__file__).parent / "relay.py").read_text()
        self.sandbox = subprocess.Popen(
            [*under, SGANG, "sandbox", *map(str, options), "--", sys.executable, "-c", relay],
            cwd=path,
            env=self.env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.sandbox.kill()
        self.sandbox.communicate()

    def execute(self, argv: list[str], env: dict[str, str], stdin: str, seconds: float) -> Result:
        assert self.sandbox.stdin
        assert self.sandbox.stdout
        print(json.dumps([argv, env, stdin, seconds]), file=self.sandbox.stdin, flush=True)
        return Result(*json.loads(self.sandbox.stdout.readline()))

    def start(self, command: str, name: str) -> None:
        """Starts a line of bash in the background. finish() gives its result."""
        script = f"{command} >{name}.out 2>{name}.err"
        wrapper = f'(bash -c "$0"; echo $? >{name}.tmp; mv {name}.tmp {name}.status) &>/dev/null &'
        self.run("bash", "-c", "set -m; " + wrapper, script)

    def finish(self, name: str, seconds: float = 60) -> Result:
        wait_for((self.path / f"{name}.status").exists, name, seconds)
        status, out, err = (
            (self.path / f"{name}.{part}").read_text() for part in ("status", "out", "err")
        )
        return Result(int(status), out, err)

    def batch(
        self, script: str, *options: str, status: int = 0, env: dict[str, str] | None = None
    ) -> str:
        """Runs lines of bash as a batch job, and returns its output."""
        done = self.path / "batch.status"
        done.unlink(missing_ok=True)
        directives = [line for line in script.splitlines() if line.startswith("#SBATCH")]
        report = "trap 'echo $? >batch.tmp; mv batch.tmp batch.status' EXIT"
        (self.path / "batch.sh").write_text("\n".join(["#!/bin/bash", *directives, report, script]))
        self.run("sbatch", "--output=batch.out", *options, "batch.sh", env=env)
        wait_for(done.exists, "the batch job")
        output = (self.path / "batch.out").read_text()
        assert int(done.read_text()) == status, output
        return output

    def kill(self, pid: Argument, signal: str = "KILL") -> None:
        self.run("bash", "-c", f"kill -s {signal} -- {pid}")

    def parent_of(self, pid: int) -> int:
        return int(self.run("ps", "-o", "ppid=", "-p", pid).out)

    def supervisor(self, name: str = "job") -> int:
        pattern = f"supervise {self.path}/home/jobs/{name}/"
        # A child has the same command line until it has started its own program.
        return int(self.run("pgrep", "--oldest", "-f", pattern).out)

    def freeze_supervisor(self, name: str) -> str:
        """Stops it and its keeper, so that neither writes another word, and gives their ids."""
        supervisor = self.supervisor(name)
        both = f"{self.parent_of(supervisor)} {supervisor}"
        self.kill(both, "STOP")
        return both

    def node(self, action: str, name: str) -> None:
        self.run("sgang", "sandbox", f"--{action}-node", name)

    def training(self, ranks: int, past: int = 0, name: str = "job", seconds: float = 90) -> Any:
        """The status once that many ranks have joined, and have taken a step beyond `past`."""

        def joined(job: Any) -> bool:
            assert job["state"] not in ENDED, job["reason"]
            at_work = [r for r in job["ranks"] if r["state"] == "Running" and r["transport"]]
            return job["state"] == "Running" and len(at_work) == len(job["ranks"]) == ranks

        step = max(past, self.wait_until(joined, name, seconds)["step"])
        return self.wait_until(lambda job: joined(job) and job["step"] > step, name, seconds)

    def ended(self, name: str = "job", seconds: float = 90) -> Any:
        return self.wait_until(lambda job: job["state"] in ENDED, name, seconds)

    def listeners(self, pid: int) -> list[tuple[str, int]]:
        """Each program but Slurm's that others can call on that process's node, and its port."""
        own = f"/proc/{pid}/net"
        ports = {}
        for row in self.run("cat", f"{own}/tcp", f"{own}/tcp6").out.splitlines():
            _, local, _, state, *_, inode = row.split()[:10]
            if state == "0A" and "0100007F:" not in local:
                ports[f"socket:[{inode}]"] = int(local.split(":")[1], 16)
        sockets = "find /proc/[0-9]*/fd -lname 'socket:*' -printf '%l %h\\n'"
        names = dict(
            line.split(maxsplit=1) for line in self.run("ps", "-eo", "pid=,comm=").out.splitlines()
        )
        found = {}
        # A task inherits a socket of Slurm's PMIx.
        slurms = set()
        for line in self.run("sh", "-c", sockets, status=None).out.splitlines():
            socket, directory = line.split()
            name = names.get(directory.split("/")[2], "")
            if name.startswith(("slurm", "srun")):
                slurms.add(socket)
            elif name and socket in ports:
                found[socket] = name
        return [(name, ports[socket]) for socket, name in found.items() if socket not in slurms]

    def release(self) -> str:
        """Slurm's, such as 22.05.8."""
        return self.run("sinfo", "--version").out.split()[-1]

    def runs_jobs_without_environment(self) -> bool:
        """From 25.05, `sbatch --export=NONE` needs a slurmd that is root."""
        return self.release() < "25.05"

    def queue(self) -> list[str]:
        """The states of the jobs that Slurm has pending or running."""
        return self.run("squeue", "--noheader", "--states=PD,R", "--format=%T").out.split()
