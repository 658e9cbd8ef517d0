"""Copies this machine's Slurm, and what else a sandbox starts, into a folder that runs anywhere.

usage: pack_slurm.py FOLDER PATCHELF

It is for `./dev gpu-check`, and needs a glibc as new as this machine's. FOLDER/bin goes on PATH,
and FOLDER/plugins is slurm.conf's PluginDir.
"""

import re
import shutil
import subprocess
import sys
from pathlib import Path

PROGRAMS = (
    *("munged", "slurmctld", "slurmstepd", "ip", "ps", "pgrep"),
    *("sacct", "salloc", "sbatch", "scancel", "scontrol", "sinfo", "squeue", "srun"),
)
GLIBC = re.compile(r"lib(c|m|dl|rt|pthread|resolv|util)\.so")
# The path of slurmstepd is compiled into slurmd.
SLURMD = """#!/bin/sh
here=$(dirname "$0")
exec "$here/../libexec/slurmd" -d "$here/slurmstepd" "$@"
"""


def libraries_of(file: Path) -> list[Path]:
    listing = subprocess.check_output(["ldd", file], text=True)
    found = map(Path, re.findall(r"=> (/\S+)", listing))
    return [library for library in found if not GLIBC.match(library.name)]


def copy(file: Path, to: Path, patchelf: str) -> None:
    """With the libraries that it needs."""
    if to.exists():
        return
    to.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(file, to)
    subprocess.run([patchelf, "--set-rpath", "$ORIGIN/../lib", to], check=True)
    for library in libraries_of(file):
        copy(library, to.parents[1] / "lib" / library.name, patchelf)


def program(name: str) -> Path:
    return Path(shutil.which(name, path="/usr/bin:/usr/sbin:/sbin") or sys.exit(f"no {name} here"))


def main() -> None:
    folder, patchelf = Path(sys.argv[1]), sys.argv[2]
    for name in PROGRAMS:
        copy(program(name), folder / "bin" / name, patchelf)
    copy(program("slurmd"), folder / "libexec/slurmd", patchelf)
    (folder / "bin/slurmd").write_text(SLURMD)
    (folder / "bin/slurmd").chmod(0o755)
    [plugins] = {each.parent for each in libraries_of(program("srun")) if "slurm" in each.name}
    for plugin in plugins.glob("*_*.so"):
        # These would bring large libraries, and a sandbox runs without them.
        if not re.search("pmix|lua|mysql|json|yaml|jwt|datawarp|knl|cray|cgroup_v2", plugin.name):
            copy(plugin, folder / "plugins" / plugin.name, patchelf)


if __name__ == "__main__":
    main()
