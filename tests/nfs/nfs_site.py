"""An NFS server and its clients, in namespaces that end with the process that made them."""

import os
import shutil
import signal
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Self

from harness.paths import BUILD
from harness.workspace import Argument, Result, Workspace, wait_for

NFS_MOUNT = BUILD / "tests/nfs/nfs-mount"
UNSHARE = ["unshare", "--mount", "--net", "--ipc", "--pid", "--kill-child", "--mount-proc"]
MOUNTS = {"a": [], "b": [], "lossy": ["--resend-renames"]}

# With a /run and a /var/lib of their own, the daemons neither meet the host's nor leave state.
PREPARE = """
mount -t tmpfs none /run
mount -t tmpfs none /var/lib/nfs
mount -t tmpfs -o size=8m none disk
mkdir /run/rpcbind /var/lib/nfs/ganesha disk/export
ip link set lo up
echo ready
exec cat
"""

GANESHA = """
NFS_CORE_PARAM {{
  Protocols = 3; NFS_Port = 2049; MNT_Port = 20048; Enable_NLM = false; Enable_RQUOTA = false;
}}
NFSv4 {{ Graceless = true; }}
EXPORT {{
  Export_Id = 1; Path = "{export}"; Protocols = 3; Access_Type = RW; Squash = None;
  FSAL {{ Name = VFS; }}
}}
"""


def unavailable() -> str | None:
    """Why there can be no site on this machine."""
    if os.geteuid() != 0:
        return "the NFS server needs root"
    if not os.access("/dev/fuse", os.R_OK | os.W_OK):
        return "the NFS mounts need /dev/fuse"
    for program in ("ganesha.nfsd", "rpcbind", "ip", "unshare", "nsenter"):
        if not shutil.which(program):
            return f"{program} is not installed"
    if not NFS_MOUNT.exists():
        return f"{NFS_MOUNT} is not built: it needs libnfs-dev and libfuse3-dev"
    probe = subprocess.run([*UNSHARE, "true"], capture_output=True, text=True)
    return probe.stderr.strip() if probe.returncode != 0 else None


class Process:
    """Runs in the background in a site. nsenter, its parent, stops, thaws and dies as it does."""

    def __init__(self, argv: list[str], env: dict[str, str], log: Path) -> None:
        self.log = log
        with log.open("w") as file:
            self.parent = subprocess.Popen(
                argv, env=env, stdin=subprocess.DEVNULL, stdout=file, stderr=file
            )

    def output(self) -> str:
        return self.log.read_text()

    def wait_until(self, condition: Callable[[], object], what: str) -> None:
        def holds() -> bool:
            assert self.parent.poll() is None, f"ended before {what}\n{self.output()}"
            return bool(condition())

        wait_for(holds, what)

    def wait_for_text(self, text: str, since: int = 0) -> None:
        self.wait_until(lambda: text in self.output()[since:], repr(text))

    def wait_frozen(self) -> None:
        flags = os.WSTOPPED | os.WNOHANG
        self.wait_until(lambda: os.waitid(os.P_PID, self.parent.pid, flags), "a freeze")

    def thaw(self) -> None:
        self.parent.send_signal(signal.SIGCONT)

    def finish(self, status: int = 0) -> str:
        assert self.parent.wait(60) == status, self.output()
        return self.output()


class Site(Workspace):
    """Commands run beside the directories of MOUNTS, each another client of one small export."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        # A disk that a test has filled stays full.
        self.env["SGANG_OUTAGE_SECONDS"] = "1"
        for name in ("disk", *MOUNTS):
            (path / name).mkdir()
        self.export_path = path / "disk/export"
        (path / "ganesha.conf").write_text(GANESHA.format(export=self.export_path))
        self.processes: list[Process] = []
        self.mounts: dict[str, Process] = {}

    def __enter__(self) -> Self:
        self.init = subprocess.Popen(
            [*UNSHARE, "sh", "-ec", PREPARE],
            cwd=self.path,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        try:
            assert self.init.stdout.readline() == "ready\n"
            self.run("rpcbind")
            self.start_server()
            for name, options in MOUNTS.items():
                self.mounts[name] = self.start(NFS_MOUNT, self.export_path, name, *options)
            for name, mount in self.mounts.items():
                mount.wait_until(self.reach(name).is_mount, f"mount {name}")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        # The end of init's input kills everything in the site. A frozen parent could not reap.
        self.init.stdin.close()
        for process in self.processes:
            process.thaw()
            process.parent.wait(60)
        self.init.stdout.close()
        self.init.wait(60)

    def inside(self, argv: list[str]) -> list[str]:
        spaces = f"/proc/{self.init.pid}/ns"
        return [
            *("nsenter", f"--mount={spaces}/mnt", f"--net={spaces}/net", f"--ipc={spaces}/ipc"),
            *(f"--pid={spaces}/pid_for_children", "env", f"--chdir={self.path}", *argv),
        ]

    def reach(self, path: str) -> Path:
        """The way from out here to a path in the site."""
        return Path(f"/proc/{self.init.pid}/root{self.path / path}")

    def execute(self, argv: list[str], env: dict[str, str], stdin: str, seconds: float) -> Result:
        return super().execute(self.inside(argv), env, stdin, seconds)

    def start(self, *argv: Argument, env: dict[str, str] | None = None) -> Process:
        log = self.path / f"{len(self.processes)}.{Path(str(argv[0])).name}.log"
        process = Process(self.inside([str(a) for a in argv]), {**self.env, **(env or {})}, log)
        self.processes.append(process)
        return process

    def start_server(self) -> None:
        # The epoch tells clients of a restart. By default it is the time, in whole seconds.
        self.server = self.start(
            *("ganesha.nfsd", "-F", "-f", self.path / "ganesha.conf", "-L", "STDERR"),
            *("-p", "/run/ganesha.pid", "-E", len(self.processes) + 1),
        )
        self.server.wait_for_text("NFS SERVER INITIALIZED")

    def kill_server(self) -> None:
        self.run("sh", "-c", "kill -KILL $(cat /run/ganesha.pid) && rm /run/ganesha.pid")
        self.server.finish(-signal.SIGKILL)

    def fill_disk(self) -> None:
        result = self.run("dd", "if=/dev/zero", "of=disk/filler", "bs=4k", status=1)
        assert "No space left on device" in result.err

    def free_disk(self) -> None:
        self.reach("disk/filler").unlink()

    def export(self, name: str = "job") -> bytes:
        """As in any workspace, but NAME may lie on a mount, which is not there out here."""
        self.run("sgang", "checkpoint", "export", f"{name}.ckpt", "export.safetensors")
        return (self.path / "export.safetensors").read_bytes()
