"""Servers on a sandbox's login host, and a search for secrets."""

import shlex
import sys
from pathlib import Path

from harness.cluster import Cluster
from harness.workspace import Argument, Workspace, wait_for


def login_address(cluster: Cluster) -> str:
    return cluster.run("srun", "printenv", "SLURM_LAUNCH_NODE_IPADDR").out.strip()


def serve(cluster: Cluster, port: int, *command: Argument) -> int:
    """Starts the server, and gives its process id once it listens."""
    name = f"server-{port}"
    line = f"echo $$ >{name}.pid; exec {shlex.join(map(str, command))}"
    cluster.start(line, name)
    listing = ("ss", "--no-header", "--listening", "--tcp", f"sport = {port}")
    wait_for(lambda: cluster.run(*listing).out, name, 120)
    return int((cluster.path / f"{name}.pid").read_text())


class Store:
    """An S3 server's buckets, as their owner sees them."""

    def __init__(self, cluster: Cluster, port: int, key: str, secret: str) -> None:
        self.cluster = cluster
        self.endpoint = f"http://{login_address(cluster)}:{port}"
        self.env = {
            "AWS_CA_BUNDLE": "",  # Debian's rclone cannot start with one.
            "RCLONE_S3_PROVIDER": "Other",
            "RCLONE_S3_ENDPOINT": self.endpoint,
            "RCLONE_S3_ACCESS_KEY_ID": key,
            "RCLONE_S3_SECRET_ACCESS_KEY": secret,
        }

    def rclone(self, verb: str, path: str, *more: str, stdin: str = "") -> str:
        return self.cluster.run("rclone", verb, f":s3:{path}", *more, env=self.env, stdin=stdin).out

    def write(self, path: str, text: str) -> None:
        self.rclone("rcat", path, stdin=text)

    def names(self, path: str) -> list[str]:
        return sorted(self.rclone("lsf", path, "--recursive", "--files-only").splitlines())


def serve_moto(cluster: Cluster, port: int) -> int:
    return serve(cluster, port, sys.executable, "-m", "moto.server", "-H", "0.0.0.0", "-p", port)


def files_holding(secret: str, directory: Path) -> list[Path]:
    """As it is, or in hexadecimal."""
    forms = (secret.encode(), secret.encode().hex().encode())

    def holds(path: Path) -> bool:
        try:
            return path.is_file() and any(form in path.read_bytes() for form in forms)
        except FileNotFoundError:  # A running job renames its files into place.
            return False

    return [path for path in directory.rglob("*") if holds(path)]


def spy_on(cluster: Workspace, *programs: str) -> dict[str, str]:
    """A PATH on which each of these adds its arguments to calls.txt, and then runs."""
    for program in programs:
        real = cluster.run("which", program).out.strip()
        script = f'#!/bin/sh\necho {program} "$@" >>{cluster.path}/calls.txt\nexec {real} "$@"\n'
        cluster.write_program(f"spies/{program}", script)
    (cluster.path / "calls.txt").write_text("")
    return cluster.path_with("spies")
