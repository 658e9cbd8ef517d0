"""Virtual machines under QEMU's emulation, on a network that has only them."""

import json
import os
import shutil
import socket
import subprocess
from pathlib import Path

from harness.paths import BUILD, ROOT
from harness.workspace import Argument, Result

GUESTS = {"files": 512, "login": 2048, "n1": 4096, "n2": 4096, "n3": 4096}  # MiB
NODES = [name for name in GUESTS if name.startswith("n")]
USERS = {"ada": 2001, "bob": 2002}
KERNEL = ROOT / "build/kernel"
SYSTEM_PATH = {**os.environ, "PATH": f"/usr/sbin:{os.environ['PATH']}"}


def address_of(name: str) -> str:
    return f"10.91.0.{list(GUESTS).index(name) + 1}"


def tool(*argv: Argument, **options: Path | str) -> str:
    return subprocess.run(
        [str(word) for word in argv],
        cwd=options.get("cwd"),
        input=str(options.get("input", "")),
        env=SYSTEM_PATH,
        text=True,
        stdout=subprocess.PIPE,
        check=True,
    ).stdout


def write_initrd(work: Path) -> None:
    tree = work / "initrd"
    (tree / "bin").mkdir(parents=True)
    (tree / "modules").mkdir()
    shutil.copy("/bin/busybox", tree / "bin")
    shutil.copy(work / "site/init.sh", tree / "init")
    (release,) = (KERNEL / "lib/modules").iterdir()
    wanted = ["virtio_pci", "virtio_net", "virtio_console", "9pnet_virtio", "9p", "overlay"]
    steps = tool("modprobe", "-d", KERNEL, "-S", release.name, "--show-depends", "-a", *wanted)
    files = [line.split()[1] for line in steps.splitlines() if line.startswith("insmod")]
    for number, file in enumerate(dict.fromkeys(files)):
        shutil.copy(file, tree / f"modules/{number:03}.ko")
    names = "\n".join(str(path.relative_to(tree)) for path in sorted(tree.rglob("*")))
    tool("cpio", "--quiet", "-o", "-H", "newc", "-O", work / "initrd.cpio", cwd=tree, input=names)


def write_site(work: Path) -> None:
    """All that the guests have beside the host's own files, with sgang as an admin installs it."""
    site = work / "site"
    shutil.copytree(ROOT / "tests/vm/site", site)
    shutil.copy(ROOT / "tests/harness/relay.py", site)
    shutil.copytree(KERNEL / "lib/modules", site / "modules", copy_function=os.link, symlinks=True)
    tool(
        "env",
        "SGANG_FINAL_PREFIX=/opt/sgang",
        "cmake",
        "--install",
        BUILD,
        "--prefix",
        site / "sgang",
    )
    # No user can write there, so each process would compile the package again.
    tool("/usr/bin/python3", "-m", "compileall", "-q", site / "sgang/share/sgang/python")
    (site / "munge.key").write_bytes(os.urandom(128))
    hosts = [f"{address_of(name)} {name}\n" for name in GUESTS]
    (site / "etc/hosts").write_text("".join(["127.0.0.1 localhost\n", *hosts]))
    (site / "group").write_text("".join(f"{user}:x:{n}:\n" for user, n in USERS.items()))
    (site / "passwd").write_text(
        "".join(f"{user}:x:{n}:{n}::/nfs/{user}:/bin/bash\n" for user, n in USERS.items())
    )
    (work / "logs").mkdir()
    tool("mkfs.ext4", "-q", work / "files.img", "4G")


class Switch:
    """A network namespace with a bridge, and a port for each guest."""

    def __init__(self) -> None:
        ports = "".join(
            f"ip tuntap add {name} mode tap; ip link set {name} master switch up; "
            for name in GUESTS
        )
        script = f"ip link add switch up type bridge; {ports} echo ready; exec cat"
        self.holder = subprocess.Popen(
            ["unshare", "--map-root-user", "--net", "sh", "-ec", script],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=SYSTEM_PATH,
        )
        assert self.holder.stdout
        assert self.holder.stdout.readline() == b"ready\n"
        self.enter = [
            "nsenter",
            f"--target={self.holder.pid}",
            "-U",
            "-n",
            "--preserve-credentials",
        ]

    def close(self) -> None:
        self.holder.communicate()


class Machine:
    """Its commands go over a serial port, so they need no network."""

    def __init__(self, name: str, work: Path, switch: Switch) -> None:
        self.name, self.work, self.switch = name, work, switch
        self.address = address_of(name)
        self.qemu: subprocess.Popen[bytes] | None = None

    def power_on(self) -> None:
        """Returns at once. The next command waits until it has booted."""
        assert self.qemu is None
        self.line, theirs = socket.socketpair()
        self.answers = self.line.makefile()
        (kernel,) = KERNEL.glob("boot/vmlinuz-*")
        share = "local,security_model=none,multidevs=remap"
        options = [
            # Guests on a host with few CPUs spin less for each other with one thread apiece.
            "-accel tcg,thread=single -cpu Westmere -nodefaults -display none -no-reboot",
            f"-smp {4 if self.name in NODES else 1} -m {GUESTS[self.name]} -initrd initrd.cpio",
            f"-chardev file,id=console,append=on,path=logs/{self.name}.console",
            "-serial chardev:console -device virtio-rng-pci -device virtio-serial",
            f"-chardev socket,id=line,fd={theirs.fileno()} -device virtserialport,chardev=line",
            f"-virtfs {share},path=/,mount_tag=host,readonly=on",
            f"-virtfs {share},path=site,mount_tag=site,readonly=on",
            f"-virtfs {share},path=logs,mount_tag=logs",
            f"-netdev tap,id=net,ifname={self.name},script=no,downscript=no",
            f"-device virtio-net-pci,netdev=net,mac=02:91:00:00:00:0{self.address[-1]}",
            "-drive file=files.img,format=raw,if=virtio" if self.name == "files" else "",
        ]
        # A busy host fails the kernel's checks of its clocks, and the other clocks are slow.
        line = "console=ttyS0 quiet panic=-1 mitigations=off no_timer_check tsc=reliable "
        # With fixed addresses, code that has been translated serves the next process too.
        line += "norandmaps init_on_alloc=0 randomize_kstack_offset=0 lsm=landlock nowatchdog "
        line += f"GUEST={self.name} ADDRESS={self.address}"
        with theirs:
            self.qemu = subprocess.Popen(
                [
                    *self.switch.enter,
                    *("setpriv", "--pdeathsig=KILL", "qemu-system-x86_64"),
                    *" ".join(options).split(),
                    *("-kernel", kernel, "-append", line),
                ],
                cwd=self.work,
                pass_fds=[theirs.fileno()],
            )

    def power_off(self) -> None:
        """As when its plug is pulled."""
        if self.qemu is not None:
            self.qemu.kill()
            self.qemu.wait()
            self.answers.close()
            self.line.close()
        self.qemu = None

    def execute(self, argv: list[str], stdin: str = "", seconds: float = 900) -> Result:
        self.line.settimeout(seconds + 300)
        self.line.sendall(json.dumps([argv, {}, stdin, seconds]).encode() + b"\n")
        answer = self.answers.readline()
        assert answer, (self.work / f"logs/{self.name}.console").read_text()[-4000:]
        return Result(*json.loads(answer))

    def shell(self, script: str) -> str:
        """As root."""
        result = self.execute(["bash", "-ec", script])
        assert result.status == 0, f"{self.name}: {script}\n{result.out}\n{result.err}"
        return result.out
